"""Run the user's code many times: seeded, in parallel, resumable, and checked for leaks."""
