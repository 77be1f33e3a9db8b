// Reorders the cells of a layered layout to suit the ports of its open boxes. dagre takes every edge to meet a node at
// its centre, so it cannot see an edge that arrives on the left of a box whose port for it is on the right.

import { grouped } from "./scene.js";

const SWEEPS = 6;

/** Swaps the `x` of cells within their layers, if that leaves fewer crossings. */
export function untangle(cells, steps) {
  if (!steps.some(({ upperPort, lowerPort }) => upperPort || lowerPort)) return;
  const layers = grouped(cells, (cell) => cell.layer).sort((a, b) => a[0].layer - b[0].layer);
  const places = layers.map((layer) => layer.sort((a, b) => a.x - b.x).map((cell) => cell.x));
  const gaps = grouped(steps, (step) => step.upper.layer);
  const above = new Map(grouped(steps, (step) => step.lower).map((group) => [group[0].lower, group]));
  const below = new Map(grouped(steps, (step) => step.upper).map((group) => [group[0].upper, group]));

  // A port adds a fraction of one place.
  const number = (layer) => layer.forEach((cell, index) => (cell.place = index));
  const top = (step) => step.upper.place + step.upperPort;
  const bottom = (step) => step.lower.place + step.lowerPort;
  const crossings = () => {
    const crosses = (a, b) => (top(a) - top(b)) * (bottom(a) - bottom(b)) < 0;
    return gaps.reduce((sum, gap) => gap.reduce((n, a) => n + gap.filter((b) => crosses(a, b)).length, sum), 0);
  };
  const sortLayer = (layer, joins, far) => {
    const mean = (group) => group.reduce((sum, step) => sum + far(step), 0) / group.length;
    const joined = layer.filter((cell) => joins.has(cell)).sort((a, b) => mean(joins.get(a)) - mean(joins.get(b)));
    layer.forEach((cell, index) => (layer[index] = joins.has(cell) ? joined.shift() : cell));
    number(layer);
  };

  layers.forEach(number);
  let fewest = crossings();
  for (let sweep = 0; sweep < SWEEPS && fewest > 0; sweep++) {
    if (sweep % 2) for (const layer of layers) sortLayer(layer, above, top);
    else for (const layer of layers.toReversed()) sortLayer(layer, below, bottom);
    const count = crossings();
    if (count >= fewest) continue;
    fewest = count;
    layers.forEach((layer, row) => layer.forEach((cell, index) => (cell.x = places[row][index])));
  }
}
