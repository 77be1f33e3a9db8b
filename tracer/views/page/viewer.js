// The state of the page, and everything that a reader can do to it.
//
// The panels listen for three events: "scene" (what is drawn), "sizes" (the numbers) and "selection".

import { Camera } from "./camera.js";
import { Costs } from "./cost.js";
import { byId } from "./dom.js";
import { drawScene, markSelection, writeFigures, writeShapes } from "./draw.js";
import { layOut } from "./layout.js";
import { drawLegend } from "./legend.js";
import { readOps } from "./ops.js";
import { buildScene } from "./scene.js";
import { Sizes } from "./sizes.js";
import { buildTree, canOpen, descendants, isOpen, openFirstView, uncover, visible } from "./tree.js";

const FIRST_VIEW_BOXES = 24;

export class Viewer extends EventTarget {
  constructor(dump) {
    super();
    this.dump = dump;
    this.sources = new Map(Object.entries(dump.sources));
    this.sizes = new Sizes(dump);
    this.camera = new Camera(byId("canvas"), byId("scene"));
    this.passes = new Map();
    this.direction = "forward";
    this.colour = "kind";
    this.numbers = false;
    this.selected = null;
  }

  on(types, listener) {
    for (const type of types.split(" ")) this.addEventListener(type, listener);
  }

  announce(type) {
    this.dispatchEvent(new Event(type));
  }

  /** The ops, tree and costs of the "forward" or "backward" graph, made on first use. */
  pass(direction = this.direction) {
    if (!this.passes.has(direction)) {
      const { dump } = this;
      const graph = direction === "forward" ? readOps(dump, dump) : readOps(dump.backward, dump, this.pass("forward"));
      const root = buildTree(graph, dump.name);
      openFirstView(root, FIRST_VIEW_BOXES);
      const leaves = [...descendants(root)].filter((item) => item.op);
      const costs = dump.cost && new Costs(dump.cost, graph, root, this.sizes);
      for (const saved of graph.backward ? [] : (dump.backward?.saved ?? [])) {
        const op = graph.byName.get(saved.node);
        if (op) (op.kept ??= []).push(saved);
      }
      this.passes.set(direction, { ...graph, root, leaves, costs });
    }
    return this.passes.get(direction);
  }

  /** The figure that boxes show: the one that colours them, or else FLOPs. */
  get metric() {
    const flops = this.direction === "forward" ? "flops" : "backward_flops";
    return this.pass().costs?.metric(this.colour === "kind" || this.colour === "flops" ? flops : this.colour);
  }

  boxOf(item) {
    return this.scene.boxes.find((box) => box.item === item);
  }

  /** Lays out and draws again. The top of the item `anchor` stays where it is on the screen. */
  redraw(anchor = null) {
    const before = anchor && this.boxOf(anchor);
    const { root, ops } = this.pass();
    this.scene = buildScene(root, ops);
    layOut(this.scene, this.metric);
    drawScene(byId("scene"), this.scene, ops, {
      select: (box) => {
        this.select(box.item);
        if (!box.children) this.camera.show(box);
      },
      toggle: (item) => this.toggle(item),
      unroll: (item) => this.unroll(item),
    });
    this.writeNumbers();
    const after = anchor && this.boxOf(anchor);
    if (before && after) {
      const { scale } = this.camera;
      this.camera.pan((before.x + before.width / 2 - after.x - after.width / 2) * scale, (before.y - after.y) * scale);
    }
    this.announce("scene");
    let { selected } = this;
    while (selected && !this.boxOf(selected)) selected = selected.parent;
    this.select(selected === root ? null : selected);
  }

  writeNumbers() {
    const { scene, metric } = this;
    const shaded = this.colour !== "kind";
    writeShapes(scene, this.numbers ? this.sizes : null);
    drawLegend(byId("legend"), scene, shaded && metric, writeFigures(scene, metric, shaded));
    byId("scene").classList.toggle("shaded", shaded);
  }

  select(item) {
    this.selected = item;
    const box = item && this.boxOf(item);
    markSelection(this.scene, box);
    byId("canvas").setAttribute("aria-activedescendant", box?.element.id ?? "");
    this.announce("selection");
    this.camera.keepCentre();
  }

  /** Opens whatever hides an item, selects it and brings it to the middle. */
  reveal(item, direction = this.direction) {
    this.direction = direction;
    this.selected = uncover(item);
    this.redraw();
    this.camera.centre(this.boxOf(this.selected));
  }

  /** The item for a node of the dump. A node that is not drawn has none. */
  itemNamed(name, direction) {
    const { byName, leaves } = this.pass(direction);
    return leaves[byName.get(name)?.index];
  }

  toggle(item) {
    if (!canOpen(item)) return;
    item.open = !item.open;
    if (!item.open) item.unrolled = false;
    this.redraw(item);
    this.camera.show(this.boxOf(item));
  }

  unroll(item) {
    if (!item.members) return;
    item.open = item.unrolled = !item.unrolled;
    this.redraw(item);
    this.camera.show(this.boxOf(item));
  }

  /** Opens every closed box by one level. */
  unfold() {
    for (const item of [...visible(this.pass().root)]) item.open = canOpen(item);
    this.redraw();
    this.fit(true);
  }

  /** Closes the innermost open boxes. */
  fold() {
    for (const box of this.scene.boxes.slice(1)) {
      if (isOpen(box.item) && !box.children.some((child) => child.children)) {
        box.item.open = box.item.unrolled = false;
      }
    }
    this.redraw();
    this.fit(true);
  }

  fit(readable = false) {
    this.camera.fit(this.scene.top, readable);
  }

  setDirection(direction) {
    if (direction === "backward" && !this.dump.backward) return;
    Object.assign(this, { direction, selected: null });
    this.redraw();
    this.fit(true);
  }

  setColour(colour) {
    this.colour = colour;
    this.redraw(this.selected ?? this.pass().root);
  }

  showNumbers(numbers) {
    this.numbers = numbers;
    this.writeNumbers();
    this.announce("sizes");
  }

  setSize(name, value) {
    this.sizes.set(name, value);
    this.showNumbers(true);
  }

  resetSizes() {
    this.sizes.reset();
    this.showNumbers(false);
  }
}
