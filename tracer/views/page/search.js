// Finds modules and ops by name, op or shape, inside folded modules too.

import { byId, fill, html } from "./dom.js";
import { mark } from "./draw.js";
import { shortDtype, tensorText } from "./format.js";
import { descendants } from "./tree.js";

const MAX_LISTED = 40;
const squeeze = (text) => text.toLowerCase().replace(/\s+/g, "");

function wordsOf(item) {
  const { op } = item;
  return squeeze([item.path, item.title, item.detail, op?.node.name, op?.node.target].filter(Boolean).join("|"));
}

/** Every way to write the shapes that an op yields: with either name of the dtype, as formulas and as numbers. */
function shapesOf(op, sizes) {
  const spellings = op.tensors.flatMap((tensor) => [tensor, { ...tensor, dtype: shortDtype(tensor.dtype) }]);
  return squeeze(spellings.flatMap((tensor) => [tensorText(tensor), tensorText(tensor, sizes)]).join("|"));
}

function find(viewer, text) {
  const query = squeeze(text);
  if (!query) return [];
  const items = [...descendants(viewer.pass().root)].filter((item) => item.parent && !item.members);
  // A name matches where it ends, so that a module's path does not bring up everything inside it.
  const named = (item) => {
    item.words ??= wordsOf(item);
    const outer = item.parent.type === "module" ? squeeze(item.parent.path) : "";
    return (outer.includes(query) ? item.words.replace(outer, "") : item.words).includes(query);
  };
  return items.filter((item) => named(item) || (item.op && shapesOf(item.op, viewer.sizes).includes(query)));
}

export function mountSearch(viewer) {
  const [field, list] = [byId("search"), byId("results")];
  let [matches, current, searched] = [[], -1, null];

  const highlight = () => {
    const { scene } = viewer;
    mark(scene, "match", new Set(matches.map((item) => boxFor(scene, item))));
  };
  const show = () => {
    const start = Math.max(0, current - MAX_LISTED / 2);
    const rows = matches.slice(start, start + MAX_LISTED).map((item, offset) => {
      const index = start + offset;
      const name = item.path ?? [item.op?.stack.at(-1), item.op?.node.name ?? item.title].filter(Boolean).join(" › ");
      const shape = item.op?.tensors[0] && tensorText(item.op.tensors[0], viewer.numbers ? viewer.sizes : null);
      // On mousedown the field would lose the focus, and the list would close before the click.
      const mousedown = (event) => event.preventDefault();
      const attributes = { role: "option", "aria-selected": String(index === current), mousedown };
      const click = () => (go(index), byId("canvas").focus());
      return html("li", { ...attributes, click }, html("b", {}, name), html("small", {}, shape || item.detail));
    });
    fill(list, rows);
    list.querySelector("[aria-selected=true]")?.scrollIntoView({ block: "nearest" });
    const position = current < 0 ? "" : `${current + 1} of `;
    fill(byId("found"), field.value.trim() && (matches.length ? position + matches.length : "none"));
  };
  const go = (index) => {
    if (!matches.length) return;
    current = (index + matches.length) % matches.length;
    viewer.reveal(matches[current]);
    show();
  };
  const search = () => {
    [matches, current, searched] = [find(viewer, field.value), -1, viewer.direction];
    highlight();
    show();
  };

  field.addEventListener("input", search);
  field.addEventListener("keydown", (event) => {
    if (event.key === "ArrowUp" || (event.key === "Enter" && event.shiftKey)) go(Math.max(current, 0) - 1);
    else if (event.key === "ArrowDown" || event.key === "Enter") go(current + 1);
    else if (event.key === "Escape") byId("canvas").focus();
    else return;
    event.preventDefault();
  });
  viewer.on("scene", () => (searched === viewer.direction ? highlight() : search()));
  viewer.on("sizes", () => field.value && search());
}

/** The box that stands for an item: its own, or the closed one that holds it. */
function boxFor(scene, item) {
  const length = ({ first, last }) => last - first;
  let box = scene.boxOf[item.first];
  while (box.parent && length(box.item) < length(item)) box = box.parent;
  return box;
}
