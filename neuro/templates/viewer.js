"use strict";

const PLANES = [[1, 2], [0, 2], [0, 1]]; // the horizontal and vertical axes of each slice
const CANVAS_PIXELS = 480;

async function decodeArray(text, ArrayType) {
  const bytes = Uint8Array.from(atob(text), (character) => character.charCodeAt(0));
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate"));
  return new ArrayType(await new Response(stream).arrayBuffer());
}

function clamp(value, low, high) {
  return Math.min(Math.max(value, low), high);
}

function formatNumber(value, digits) {
  const rounded = Number(value.toPrecision(digits));
  const isTiny = rounded !== 0 && Math.abs(rounded) < 1e-4;
  return (isTiny ? rounded.toExponential() : String(rounded)).replaceAll("-", "−");
}

/** Draw the outline of the masked pixels of a slice. */
function drawOutline(context, mask, width, height) {
  const [pixelWidth, pixelHeight] = [context.canvas.width / width, context.canvas.height / height];
  context.fillStyle = "black";
  mask.forEach((isSet, pixel) => {
    if (!isSet) return;
    const [column, row] = [pixel % width, Math.floor(pixel / width)];
    const [left, top] = [column * pixelWidth - 1.5, row * pixelHeight - 1.5];
    if (!column || !mask[pixel - 1]) context.fillRect(left, top, 3, pixelHeight + 3);
    if (column === width - 1 || !mask[pixel + 1]) context.fillRect(left + pixelWidth, top, 3, pixelHeight + 3);
    if (!mask[pixel - width]) context.fillRect(left, top, pixelWidth + 3, 3);
    if (!mask[pixel + width]) context.fillRect(left, top + pixelHeight, pixelWidth + 3, 3);
  });
}

const viewers = [];

/** Move every viewer to a point in millimetres. */
function moveViewers(position) {
  for (const viewer of viewers) viewer.showPosition(position);
}

class Viewer {
  constructor(root, map) {
    this.root = root;
    this.map = map;
    this.voxel = map.start;
    this.threshold = map.threshold;
    this.output = root.querySelector("output");
    this.canvases = new Map(map.views.map((axis, i) => [axis, root.querySelectorAll("canvas")[i]]));
    this.canvases.forEach((canvas, axis) => this.addListeners(canvas, axis));
    const slider = root.querySelector("input");
    const minimum = Math.max(map.low, 0);
    slider.value = ((map.threshold - minimum) / (map.high - minimum)) * slider.max;
    slider.oninput = () => {
      const fraction = slider.value / slider.max;
      this.threshold = fraction ? Math.min(minimum + fraction * (map.high - minimum), map.high) : 0;
      this.drawScale();
      this.drawSlices();
    };
    this.drawScale();
  }

  addListeners(canvas, axis) {
    const { shape, sizes } = this.map;
    const [horizontal, vertical] = PLANES[axis];
    const spans = shape.map((length, i) => length * sizes[i]);
    const zoom = CANVAS_PIXELS / Math.max(...spans);
    canvas.width = Math.ceil(spans[horizontal] * zoom);
    canvas.height = Math.ceil(spans[vertical] * zoom);
    canvas.parentElement.style.flex = `${spans[horizontal]} 0 0`;

    const getPointerVoxel = (event) => {
      const box = canvas.getBoundingClientRect();
      const voxel = [...this.voxel];
      voxel[horizontal] = Math.floor(((event.clientX - box.left) / box.width) * shape[horizontal]);
      voxel[vertical] = Math.floor(((box.bottom - event.clientY) / box.height) * shape[vertical]);
      return this.clampVoxel(voxel);
    };
    const moveAlongAxis = (direction, steps) => {
      const voxel = this.voxel.map((index, i) => index + steps * (i === direction));
      moveViewers(this.getPosition(this.clampVoxel(voxel)));
    };
    canvas.onpointerdown = (event) => {
      if (event.button !== 0) return;
      canvas.setPointerCapture(event.pointerId); // keeps a drag within this view
      moveViewers(this.getPosition(getPointerVoxel(event)));
    };
    canvas.onpointermove = (event) => {
      if (canvas.hasPointerCapture(event.pointerId)) moveViewers(this.getPosition(getPointerVoxel(event)));
      else this.showReadout(getPointerVoxel(event));
    };
    canvas.onpointerleave = () => this.showReadout(this.voxel);
    canvas.onwheel = (event) => {
      if (shape[axis] === 1 || event.ctrlKey) return;
      event.preventDefault();
      moveAlongAxis(axis, -Math.sign(event.deltaY));
    };
    canvas.onkeydown = (event) => {
      const move = {
        ArrowLeft: [horizontal, -1],
        ArrowRight: [horizontal, 1],
        ArrowDown: [vertical, -1],
        ArrowUp: [vertical, 1],
        PageDown: [axis, -1],
        PageUp: [axis, 1],
      }[event.key];
      if (!move) return;
      event.preventDefault();
      moveAlongAxis(...move);
    };
  }

  clampVoxel(voxel) {
    return voxel.map((index, i) => clamp(index, 0, this.map.shape[i] - 1));
  }

  getPosition(voxel) {
    return voxel.map((index, i) => this.map.origin[i] + index * this.map.sizes[i]);
  }

  showPosition(position) {
    const { origin, sizes } = this.map;
    this.voxel = this.clampVoxel(position.map((mm, i) => Math.round((mm - origin[i]) / sizes[i])));
    this.drawSlices();
  }

  getFlatIndex([i, j, k]) {
    return i + this.map.shape[0] * (j + this.map.shape[1] * k);
  }

  getColor(voxel) {
    const { anatomy, cells, values, colours, low, high, hidesZero } = this.map;
    const index = this.getFlatIndex(voxel);
    const value = values[cells[index]];
    const isHidden = !cells[index] || (hidesZero && value === 0) || Math.abs(value) < this.threshold;
    if (isHidden) return [anatomy[index], anatomy[index], anatomy[index]];
    return colours[Math.round(clamp((value - low) / (high - low), 0, 1) * 255)];
  }

  drawSlice(canvas, axis) {
    const [horizontal, vertical] = PLANES[axis];
    const [width, height] = [this.map.shape[horizontal], this.map.shape[vertical]];
    const pixels = new ImageData(width, height);
    pixels.data.fill(255);
    const voxel = [...this.voxel];
    const mask = new Uint8Array(width * height);
    for (voxel[vertical] = 0; voxel[vertical] < height; voxel[vertical]++) {
      for (voxel[horizontal] = 0; voxel[horizontal] < width; voxel[horizontal]++) {
        const pixel = (height - 1 - voxel[vertical]) * width + voxel[horizontal];
        pixels.data.set(this.getColor(voxel), 4 * pixel);
        mask[pixel] = this.map.significant[this.map.cells[this.getFlatIndex(voxel)]];
      }
    }
    const plane = new OffscreenCanvas(width, height);
    plane.getContext("2d").putImageData(pixels, 0, 0);
    const context = canvas.getContext("2d");
    context.imageSmoothingEnabled = false;
    context.drawImage(plane, 0, 0, canvas.width, canvas.height);
    drawOutline(context, mask, width, height);
    context.fillStyle = "rgba(0, 200, 255, 0.8)";
    context.fillRect(((this.voxel[horizontal] + 0.5) / width) * canvas.width - 1, 0, 2, canvas.height);
    context.fillRect(0, (1 - (this.voxel[vertical] + 0.5) / height) * canvas.height - 1, canvas.width, 2);
  }

  drawScale() {
    const { colours, low, high } = this.map;
    const stops = colours.map((color, i) => {
      const value = low + (i / 255) * (high - low);
      return Math.abs(value) < this.threshold ? "#d9d9d9" : `rgb(${color})`;
    });
    this.root.querySelector(".ramp").style.background = `linear-gradient(to right, ${stops})`;
    this.root.querySelector(".threshold").textContent = formatNumber(this.threshold, 3);
  }

  drawSlices() {
    this.canvases.forEach((canvas, axis) => this.drawSlice(canvas, axis));
    this.showReadout(this.voxel);
  }

  showReadout(voxel) {
    const { cells, values, regions, names } = this.map;
    const position = this.getPosition(voxel).map((mm, i) => {
      return `${"xyz"[i]} = ${formatNumber(Math.round(10 * mm) / 10, 5)}`;
    });
    const cell = cells[this.getFlatIndex(voxel)];
    const name = names[regions[cell] - 1] ?? "Value";
    const readout = cell ? `${name}: ${formatNumber(values[cell], 4)}` : "Outside the map";
    this.output.textContent = `${position.join(", ")} mm\n${readout}`;
  }
}

async function loadViewer(root) {
  const map = JSON.parse(root.querySelector("script").textContent);
  const types = {
    anatomy: Uint8Array,
    cells: Int32Array,
    regions: Int32Array,
    significant: Uint8Array,
    values: Float64Array,
  };
  for (const [key, type] of Object.entries(types)) map[key] = await decodeArray(map[key], type);
  return new Viewer(root, map);
}

Promise.all([...document.querySelectorAll(".viewer")].map(loadViewer)).then((loaded) => {
  viewers.push(...loaded);
  if (viewers.length) moveViewers(viewers[0].getPosition(viewers[0].voxel));
});

// A click on a region moves the viewers to it; elsewhere in its row, to the row's first region.
// The focus follows, and Escape returns it to the table.
let lastLink = null;
document.addEventListener("keydown", ({ key, target }) => {
  if (key === "Escape" && target.closest(".viewer")) lastLink?.focus();
});
document.addEventListener("click", ({ target }) => {
  const link = target.closest("[data-position]") ?? target.closest("tr")?.querySelector("[data-position]");
  if (!link) return;
  moveViewers(JSON.parse(link.dataset.position));
  const { map } = link.closest("[data-map]").dataset;
  const viewer = document.querySelector(`[data-map="${map}"] .viewer`);
  viewer?.scrollIntoView({ block: "center" });
  viewer?.querySelector("canvas").focus({ preventScroll: true });
  lastLink = link;
});
