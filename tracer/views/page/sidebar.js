// The panel that is always in view: a field and a slider for each symbol, the totals, the guards and the assumptions.

import { MEASURES } from "./cost.js";
import { byId, fill, html } from "./dom.js";
import { clip, exact, isSymbolic, plural, sourceText } from "./format.js";

const ORIGINS = new Map([
  ["data", "Tensor values decide it."],
  ["sizes", "It follows from the input sizes in a way that this page cannot work out."],
  ["library", "Only a library knows it."],
]);
const GUARD_KINDS = new Map([
  ["op", "an op needs it"],
  ["branch", "the code branched on it"],
  ["pin", "the code took the size's value"],
  ["bound", "the symbol's range"],
]);
const BASES = new Map([
  ["example", "from example data"],
  ["invented", "from invented data"],
  ["healthy", "a sanity check, taken to pass"],
  ["random", "from a random draw"],
  ["assume", "given in assume="],
  ["sizes", "checked at the example sizes only"],
]);

export function mountSidebar(viewer) {
  const { dump, sizes } = viewer;
  const fixed = Object.entries(dump.sizes).map(([name, value]) => `${name}=${value}`);
  const facts = [dump.device, dump.autocast && `autocast ${dump.autocast}`, dump.optimizer, ...fixed];
  fill(byId("name"), dump.name);
  fill(byId("facts"), [plural(dump.nodes.length, "node"), ...facts].filter(Boolean).join(" · "));

  byId("sizes-section").hidden = !dump.symbols.length;
  const rows = dump.symbols.map((symbol) => symbolRow(viewer, symbol));
  fill(byId("symbols"), rows);
  byId("reset").addEventListener("click", () => viewer.resetSizes());

  byId("cost-section").hidden = !dump.cost;
  const notes = dump.cost?.notes ?? [];
  byId("notes").hidden = !notes.length;
  fill(byId("notes"), html("summary", {}, plural(notes.length, "note")), ...notes.map((note) => html("p", {}, note)));
  const assumptions = dump.assumptions.map((assumption) => assumptionRow(viewer, assumption));
  fill(byId("assumptions"), assumptions.length ? assumptions : html("li", { class: "none" }, "None"));
  fill(byId("assumption-count"), assumptions.length || "");
  fill(byId("guard-count"), dump.guards.length || "");

  const update = () => {
    if (dump.cost) fill(byId("totals"), totals(dump, sizes));
    const broken = sizes.guards.filter((guard) => !sizes.holds(guard));
    const listed = [...broken, ...dump.guards.filter((guard) => sizes.holds(guard))];
    const guards = listed.map((guard) => guardRow(viewer, guard));
    fill(byId("guards"), guards.length ? guards : html("li", { class: "none" }, "None: it holds at every size"));
    byId("broken").hidden = !broken.length;
    fill(byId("broken"), broken.length > 0 && warning(viewer, broken));
  };
  viewer.on("sizes", update);
  update();
}

/** Round values for a slider: each of the first sixteen, then eight to every doubling. */
function sliderStops(lower, example) {
  const stops = new Set([lower, example]);
  const end = example > 64n ? example * 64n : 8192n;
  for (let value = 1n, step = 1n; value <= end; value += step) {
    if (value >= 16n * step) step *= 2n;
    if (value > lower) stops.add(value);
  }
  return [...stops].sort((a, b) => Number(a - b));
}

function symbolRow(viewer, { name, origin, lower }) {
  const { sizes, dump } = viewer;
  const stops = sliderStops(BigInt(lower ?? 0), sizes.values.get(name));
  const field = html("input", { type: "text", inputmode: "numeric", autocomplete: "off", "aria-label": name });
  const slider = html("input", { type: "range", max: stops.length - 1, "aria-label": `${name} slider` });
  const pin = dump.pinned.find(({ symbol }) => symbol === name)?.guard;
  const note = pin ? `Pinned to one value${where(viewer, pin, " at ")}.` : ORIGINS.get(origin);
  const problem = html("p", { class: "problem", hidden: "" }, "Type a whole number.");
  const row = html(
    "div",
    { class: "symbol" },
    html("var", { title: name }, name),
    slider,
    field,
    note && html("p", { class: pin ? "caution" : "" }, note),
    problem,
  );

  const typed = () => {
    const text = field.value.replace(/[\s,_]/g, "");
    return /^-?[0-9]{1,40}$/.test(text) ? BigInt(text) : null;
  };
  field.addEventListener("input", () => {
    problem.hidden = typed() !== null;
    if (typed() !== null) viewer.setSize(name, typed());
  });
  field.addEventListener("keydown", (event) => {
    const step = { ArrowUp: 1n, ArrowDown: -1n }[event.key];
    if (!step) return;
    event.preventDefault();
    viewer.setSize(name, sizes.values.get(name) + step);
  });
  slider.addEventListener("input", () => viewer.setSize(name, stops[slider.value]));

  const update = () => {
    const value = sizes.values.get(name);
    if (typed() !== value) field.value = value;
    problem.hidden = true;
    slider.value = stops.findLastIndex((stop) => stop <= value);
    slider.setAttribute("aria-valuetext", value);
    const broken = sizes.guards.some((guard) => !sizes.holds(guard) && sizes.namesIn(guard).includes(name));
    field.setAttribute("aria-invalid", broken);
  };
  field.addEventListener("blur", update);
  viewer.on("sizes", update);
  update();
  return row;
}

function totals({ cost, backward }, sizes) {
  const shown = [...MEASURES].filter(([measure]) => backward || !/backward|saved/.test(measure));
  return shown.map(([measure, { label, format }]) => {
    const [formula, value] = [cost[measure], sizes.of(cost[measure])];
    const title = exact(value) + (isSymbolic(formula) ? ` = ${clip(formula, 600)}` : "");
    return [html("dt", {}, label), html("dd", { title, "data-measure": measure }, format(value))];
  });
}

function where(viewer, { source }, prefix) {
  return viewer.sources.has(source) ? prefix + sourceText(viewer.sources.get(source)) : "";
}

/** A row that leads to the op on its line, if one is drawn. */
function conditionRow(viewer, fact, state, text, reason) {
  const click = () => {
    const onLine = viewer.pass("forward").leaves.filter(({ op }) => fact.source && op.node.source === fact.source);
    const inModule = onLine.filter(({ op }) => (op.node.module ?? "") === (fact.module ?? ""));
    const item = inModule.find(({ op }) => op.name === fact.op) ?? inModule[0] ?? onLine[0];
    if (item) viewer.reveal(item, "forward");
  };
  const title = viewer.sources.get(fact.source)?.text;
  const lines = [html("code", {}, text), html("small", {}, reason, where(viewer, fact, " · "))];
  return html("li", { class: state }, html("button", { click, title }, lines));
}

function guardRow(viewer, guard) {
  const reason = guard.kind === "op" && guard.op ? `${guard.op} needs it` : GUARD_KINDS.get(guard.kind);
  return conditionRow(viewer, guard, viewer.sizes.holds(guard) ? "holds" : "broken", guard.condition, reason);
}

function assumptionRow(viewer, assumption) {
  const { basis, text } = assumption;
  return conditionRow(viewer, assumption, basis === "invented" ? "invented" : "assumed", text, BASES.get(basis));
}

function warning(viewer, [guard, ...others]) {
  const { sizes } = viewer;
  const names = sizes.namesIn(guard);
  const offers = names.slice(0, 4).flatMap((name) => {
    const offer = (value) => html("button", { click: () => viewer.setSize(name, value) }, `${name}=${value}`);
    return sizes.nearest(name).map(offer);
  });
  const source = viewer.sources.get(guard.source);
  return [
    html(
      "p",
      {},
      html("strong", {}, `${sizes.describe(names)} breaks `, html("code", {}, guard.condition)),
      others.length > 0 && ` and ${plural(others.length, "other guard")}`,
      ", so the trace does not hold here.",
      offers.length > 0 && [" Nearest:", offers],
    ),
    source && html("p", {}, html("code", {}, `${sourceText(source)}: ${source.text}`)),
  ];
}
