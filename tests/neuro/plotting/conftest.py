import pytest

import neuro


@pytest.fixture(scope="module")
def space(sphere_atlas):
    return neuro.EdgeSpace(sphere_atlas, "tril")


@pytest.fixture(params=["alone", "separate", "shared"])
def draw(request):
    """Return a function that draws a map alone, or as the first panel of ``plot_maps``."""

    def draw_map(kind, brain, **options):
        if request.param == "alone":
            return getattr(neuro, f"plot_{kind}")(brain, **options)
        maps = {"First": brain, "Second": neuro.BrainMap(brain.space, 1.5 * brain.values)}
        return neuro.plot_maps(maps, kind, colorbar=request.param, **options)

    return draw_map
