// The side panel. It describes the selected item, or lists tensors by size.

import { MEASURES, tensorBytes } from "./cost.js";
import { byId, fill, html } from "./dom.js";
import { argumentText, bytes, clip, exact, isSymbolic, plural, sourceText, tensorText } from "./format.js";
import { linksAround } from "./scene.js";
import { canOpen } from "./tree.js";

const MAX_ROWS = 100;

export class Inspector {
  constructor(viewer) {
    this.viewer = viewer;
    this.list = null; // a function that gives the list being shown
    viewer.on("selection", () => {
      if (!this.following) this.list = null;
      this.update();
    });
    viewer.on("sizes", () => this.update());
  }

  /** Shows `{ title, detail, rows }`, worked out again as the sizes change. A row is `{ name, size, tensor, ... }`. */
  showList(list) {
    this.list = list;
    this.update();
  }

  showSaved() {
    const { dump, sizes } = this.viewer;
    const saved = dump.backward.saved.filter(({ kind }) => kind !== "parameter" && kind !== "buffer");
    this.showList(() => ({
      title: "Saved for backward",
      detail: `${plural(saved.length, "tensor")}, weights aside. Some may share memory.`,
      rows: saved.map(({ node, by, tensor }) => {
        const size = tensorBytes(tensor, sizes);
        return { name: node ?? by ?? "unnamed", note: by && `for ${by}`, direction: "forward", tensor, size };
      }),
    }));
  }

  update() {
    const { viewer } = this;
    const list = this.list?.();
    const item = viewer.selected;
    byId("inspector").hidden = !list && !item;
    if (!list && !item) return;
    const close = html("button", { class: "close", "aria-label": "Close", click: () => viewer.select(null) }, "×");
    const { title, detail } = list ?? item;
    fill(
      byId("inspector"),
      html("header", {}, html("h2", {}, title), close, html("p", {}, detail)),
      list ? this.sizeRows(list.rows) : describe(viewer, item),
    );
  }

  sizeRows(rows) {
    const { viewer } = this;
    const row = ({ name, note, direction, tensor, size }) => {
      const click = () => {
        const item = viewer.itemNamed(name, direction);
        this.following = true;
        if (item) viewer.reveal(item, direction);
        this.following = false;
      };
      const heading = [html("b", {}, name), note && html("small", {}, note), html("output", {}, bytes(size))];
      const shape = html("code", {}, tensorText(tensor, viewer.numbers ? viewer.sizes : null));
      return html("button", { class: "row", click }, html("span", {}, heading), shape);
    };
    const largestFirst = rows.sort((a, b) => Number(b.size - a.size));
    return section("Largest first", largestFirst, row);
  }
}

function section(title, entries, draw = (entry) => entry) {
  const rest = entries.length - MAX_ROWS;
  return (
    entries.length > 0 &&
    html(
      "section",
      { "aria-label": title },
      html("h3", {}, title),
      entries.slice(0, MAX_ROWS).map(draw),
      rest > 0 && html("p", {}, `and ${rest.toLocaleString("en-US")} more`),
    )
  );
}

/** Code that may wrap after a dot or a bracket, and not only in the middle of a name. */
function breakable(code) {
  return code.split(/(?<=[.([])/).map((piece) => [piece, html("wbr")]);
}

function describe(viewer, item) {
  const { entering, leaving } = linksAround(viewer.scene, viewer.boxOf(item));
  const { op } = item;
  const carried = (links) => [...new Set(links.flatMap((link) => link.tensors))];
  const tensors = (title, list, full) => section(title, list, (tensor) => tensorRow(viewer, tensor, null, full));
  const ends = (title, boxes) => section(title, [...new Set(boxes)], (box) => jump(viewer, box.item));
  return [
    op?.node.error !== undefined && html("pre", { class: "problem" }, op.node.error),
    actions(viewer, item),
    op && sourceSection(viewer, op),
    html("dl", {}, facts(viewer, item)),
    tensors("Inputs", carried(entering), false),
    tensors("Outputs", op ? op.tensors : carried(leaving), Boolean(op)),
    section("Cost", costRows(viewer, item)),
    op && opSections(viewer, op),
    ends(
      "Producers",
      entering.map((link) => link.from),
    ),
    ends(
      "Consumers",
      leaving.map((link) => link.to),
    ),
  ];
}

function actions(viewer, item) {
  const button = (text, click) => html("button", { click }, text);
  return html(
    "p",
    { class: "actions" },
    canOpen(item) && button(item.open ? "Fold" : "Unfold", () => viewer.toggle(item)),
    item.members &&
      button(item.unrolled ? "Show one for all" : `Show all ${item.members.length}`, () => viewer.unroll(item)),
  );
}

function sourceSection(viewer, { node, cause }) {
  const source = viewer.sources.get(node.source ?? cause?.source);
  if (!source) return null;
  const place = html("p", { title: source.file }, `${sourceText(source)}, in ${source.function}`);
  return section("Source", [place, source.text && html("pre", {}, breakable(source.text))]);
}

function facts(viewer, item) {
  const { op } = item;
  const pairs = [["Module", item.members ? null : (item.path ?? op?.stack.at(-1))]];
  if (op) {
    const { node } = op;
    const keywords = Object.entries(node.kwargs ?? {}).map(([name, value]) => `${name}=${argumentText(value)}`);
    const call = `${node.target}(${[...(node.args ?? []).map(argumentText), ...keywords].join(", ")})`;
    pairs.push(
      ["Node", node.name],
      ["Call", op.kind !== "end" && html("code", {}, breakable(clip(call, 400)))],
      ["Value", node.value !== undefined && argumentText(node.value)],
      ["Rule", node.rule && `${node.rule.name} (${node.rule.way})`],
    );
  } else {
    pairs.push(["Blocks", item.members?.length], ["Ops", item.last - item.first + 1]);
  }
  return pairs.filter(([, value]) => value).map(([name, value]) => [html("dt", {}, name), html("dd", {}, value)]);
}

function opSections(viewer, op) {
  const named = (nameOf) => (node) => tensorRow(viewer, node.outputs[0], nameOf(node), false);
  const forward = viewer.pass("forward").nodes;
  const weightName = (node) => (forward.get(node.saved_from) ?? node).target;
  const savedName = (node) => node.saved_from;
  const across = (direction) => (name) => jump(viewer, viewer.itemNamed(name, direction), direction);
  const caused = viewer.direction === "forward" && viewer.dump.backward ? viewer.pass("backward").ops : [];
  const gradients = caused.filter(({ cause }) => cause === op.node).map(({ node }) => node.name);
  return [
    section("Weights", op.weights, named(weightName)),
    section("Saved for backward", op.kept ?? [], ({ tensor, by }) => tensorRow(viewer, tensor, by && `for ${by}`)),
    section("Reads saved tensors", op.saved, named(savedName)),
    section("Gradient of", op.grads, (name) => html("p", {}, name)),
    section("Forward op", op.cause ? [op.cause.name] : [], across("forward")),
    section("Backward ops", gradients, across("backward")),
  ];
}

function tensorRow({ sizes }, tensor, name, full) {
  const { shape, stride, offset, device } = tensor;
  const layout = [
    stride ? `strides (${stride.join(", ")})` : "contiguous",
    offset && `offset ${offset}`,
    device,
    tensor.requires_grad && "requires grad",
  ];
  const now = [shape.some(isSymbolic) && tensorText({ dtype: "", shape }, sizes), bytes(tensorBytes(tensor, sizes))];
  return html(
    "div",
    { class: "tensor" },
    name && html("b", {}, name),
    html("code", {}, tensorText(tensor)),
    html("small", {}, [...now, ...(full ? layout : [])].filter(Boolean).join(" · ")),
  );
}

function costRows(viewer, item) {
  const { costs } = viewer.pass();
  // A peak is no sum, so a group shows none.
  const measures = [...MEASURES].filter(([measure]) => item.op || measure !== "peak_bytes");
  return measures
    .filter(([measure]) => costs?.termsOf(item, measure).size)
    .map(([measure, { label, format }]) => {
      const [value, formula] = [costs.of(item, measure), costs.formulaOf(item, measure)];
      const figure = html("output", { title: exact(value), "data-measure": measure }, format(value));
      const text = isSymbolic(formula) && html("code", {}, clip(formula, 300));
      return html("div", { class: "row" }, html("span", {}, label, figure), text);
    });
}

function jump(viewer, item, direction = viewer.direction) {
  if (!item) return null;
  const text = item.op && item.path === undefined ? item.op.node.name : item.title;
  return html("button", { class: "chip", click: () => viewer.reveal(item, direction) }, text);
}
