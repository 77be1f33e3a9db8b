// The plot of memory over one step, with the peak marked. A click lists what is alive at that moment.

import { MEMORY_BANDS, aliveAt, memoryOverTime } from "./cost.js";
import { byId, fill, html, svg } from "./dom.js";
import { bytes, plural } from "./format.js";

const FRAME = { left: 62, right: 14, top: 20, bottom: 18 };
const OPTIMIZER_WIDTH = 62;

export function mountMemory(viewer, inspector) {
  const { cost, backward } = viewer.dump;
  const [panel, plot] = [byId("memory"), byId("plot")];
  if (!cost?.steps.length) return;
  panel.hidden = false;
  panel.open = Boolean(backward) && !matchMedia("(0 < width < 620px)").matches;
  let [memory, cursor] = [null, null];

  const stepAt = (event) => {
    const { left, width } = plot.getBoundingClientRect();
    const step = Math.floor((event.clientX - left - FRAME.left) / stepWidth(cost.steps, width));
    return Math.max(0, Math.min(cost.steps.length - 1, step));
  };
  const listAlive = (stepOf, title) => inspector.showList(() => aliveList(viewer, stepOf(), title));
  const listPeak = () => listAlive(() => memoryOverTime(cost, viewer.sizes).peak, "Alive at the peak");

  const update = () => {
    if (!panel.open) return;
    memory = memoryOverTime(cost, viewer.sizes);
    cursor = svg("g", { class: "cursor" });
    fill(plot, drawPlot(cost.steps, memory, plot.getBoundingClientRect()), cursor);
    const used = [...MEMORY_BANDS].filter(([band]) => memory.bands.get(band).some(Boolean));
    const keys = used.map(([band, label]) => html("span", { class: `key band-${band}` }, label));
    fill(byId("bands"), keys);
  };
  plot.addEventListener("pointermove", (event) => {
    const [step, { left, width, height }] = [stepAt(event), plot.getBoundingClientRect()];
    fill(cursor, svg("path", { d: `M${Math.min(event.clientX - left, width)} ${FRAME.top}V${height - FRAME.bottom}` }));
    fill(byId("moment"), `${bytes(memory.totals[step])} at ${stepText(cost.steps[step])}`);
  });
  plot.addEventListener("pointerleave", () => [cursor, byId("moment")].forEach((element) => fill(element)));
  plot.addEventListener("click", (event) => {
    const step = stepAt(event);
    if (event.target.closest(".peak")) listPeak();
    else listAlive(() => step, "Alive at this step");
  });
  plot.addEventListener("keydown", (event) => event.key === "Enter" && listPeak());
  panel.addEventListener("toggle", update);
  new ResizeObserver(update).observe(plot);
  viewer.on("sizes", update);
}

/** Steps are equally wide, but for the optimizer's one step, which gets room for its name. */
function stepWidth(steps, width) {
  const across = width - FRAME.left - FRAME.right;
  return steps.at(-1)[0] === "optimizer" ? (across - OPTIMIZER_WIDTH) / (steps.length - 1 || 1) : across / steps.length;
}

function stepText([phase, node]) {
  return phase === "optimizer" ? "the optimizer's step" : `${node} (${phase})`;
}

function aliveList({ dump, sizes }, step, title) {
  const { cost } = dump;
  const rows = aliveAt(cost, step).map(({ name, kind, tensor, bytes: formula, born }) => {
    const direction = cost.steps[born]?.[0] === "backward" ? "backward" : "forward";
    return { name, note: kind, direction, tensor, size: sizes.of(formula) ?? 0n };
  });
  const total = rows.reduce((sum, row) => sum + row.size, 0n);
  return {
    title,
    detail: `${bytes(total)} in ${plural(rows.length, "block")}, at ${stepText(cost.steps[step])}`,
    rows,
  };
}

/** At most one step for each pixel: of those that share a pixel, the one that holds the most. */
function sample(totals, pixels) {
  const count = Math.min(totals.length, Math.max(1, Math.floor(pixels)));
  return Array.from({ length: count }, (_, column) => {
    const [start, end] = [column, column + 1].map((edge) => Math.floor((edge * totals.length) / count));
    let step = start;
    for (let other = start; other < end; other++) if (totals[other] > totals[step]) step = other;
    return { end, step };
  });
}

function drawPlot(steps, { bands, totals, peak }, { width, height }) {
  const [across, floor] = [width - FRAME.left - FRAME.right, height - FRAME.bottom];
  const x = (step) => (FRAME.left + (step === steps.length ? across : step * stepWidth(steps, width))).toFixed(1);
  const y = (size) => (floor - (Number(size) / (Number(totals[peak]) || 1)) * (floor - FRAME.top)).toFixed(1);

  const last = steps.length - 1;
  const columns = [...sample(totals.slice(0, last), across), { end: steps.length, step: last }];
  const heights = columns.map(() => 0n);
  const areas = [...bands].map(([band, series]) => {
    const outline = columns.map(({ end, step }, index) => `V${y((heights[index] += series[step]))}H${x(end)}`);
    return svg("path", { class: `band-${band}`, d: `M${x(0)} ${floor}${outline.join("")}V${floor}z` });
  });
  const ticks = [0n, totals[peak] / 2n, totals[peak]].map((size) => [
    svg("path", { class: "grid", d: `M${x(0)} ${y(size)}H${x(steps.length)}` }),
    svg("text", { x: FRAME.left - 6, y: y(size), dy: 3.5, "text-anchor": "end" }, bytes(size)),
  ]);
  const starts = [...steps.keys()].filter((step) => steps[step][0] !== steps[step - 1]?.[0]);
  const phases = starts.map((step, index) => {
    const roomy = x(starts[index + 1] ?? steps.length) - x(step) > 60;
    return [
      step > 0 && svg("path", { class: "phase", d: `M${x(step)} ${FRAME.top}V${floor + 12}` }),
      roomy && svg("text", { x: x(step), dx: step ? 5 : 0, y: floor + 13 }, steps[step][0]),
    ];
  });
  const [peakX, late] = [(Number(x(peak)) + Number(x(peak + 1))) / 2, peak > steps.length / 2];
  const caption = { x: peakX, dx: late ? -8 : 8, y: FRAME.top - 6, "text-anchor": late ? "end" : "start" };
  const marker = svg(
    "g",
    { class: "peak" },
    svg("path", { d: `M${peakX} ${FRAME.top}V${floor}` }),
    svg("circle", { cx: peakX, cy: FRAME.top, r: 4 }),
    svg("text", caption, `peak ${bytes(totals[peak])} at ${stepText(steps[peak])}`),
  );
  return [ticks, areas.reverse(), phases, marker];
}
