// Pans and zooms the graph: by dragging, the wheel, a pinch, or a call.

const ZOOM = { least: 0.02, most: 4, fitted: 1.15, legible: 0.62, readable: 0.85 };
const MARGIN = 20;
const DRAG_THRESHOLD = 4;

export class Camera {
  constructor(canvas, layer) {
    Object.assign(this, { canvas, layer, x: 0, y: 0, scale: 1, pointers: new Map(), dragged: false, steered: false });
    canvas.addEventListener("wheel", (event) => this.wheel(event), { passive: false });
    canvas.addEventListener("pointerdown", (event) => this.press(event));
    canvas.addEventListener("pointermove", (event) => this.drag(event));
    for (const type of ["pointerup", "pointercancel"]) {
      window.addEventListener(type, (event) => this.pointers.delete(event.pointerId));
    }
    canvas.addEventListener("click", (event) => this.dragged && event.stopImmediatePropagation(), { capture: true });
    this.width = this.view.width;
    new ResizeObserver(() => this.keepCentre()).observe(canvas);
  }

  get view() {
    return this.canvas.getBoundingClientRect();
  }

  /** Keeps the same point in the middle when the canvas changes width, as it does when the inspector opens. */
  keepCentre() {
    const { steered, width } = this;
    this.width = this.view.width;
    this.pan((this.width - width) / 2, 0);
    this.steered = steered;
  }

  move(x, y, scale = this.scale) {
    Object.assign(this, { x, y, scale, steered: true });
    this.layer.setAttribute("transform", `translate(${x.toFixed(1)} ${y.toFixed(1)}) scale(${scale.toFixed(4)})`);
  }

  pan(dx, dy) {
    this.move(this.x + dx, this.y + dy);
  }

  /** Zooms about a point of the canvas, by default its centre. */
  zoom(factor, x = this.view.width / 2, y = this.view.height / 2) {
    const scale = Math.max(Math.min(ZOOM.least, this.scale), Math.min(ZOOM.most, this.scale * factor));
    const ratio = scale / this.scale;
    this.move(x - (x - this.x) * ratio, y - (y - this.y) * ratio, scale);
  }

  /** Shows all of a box. If `readable`, a box that is too tall for that is shown from its top. */
  fit({ width, height }, readable = false) {
    this.keepCentre();
    const { view } = this;
    const across = Math.max(view.width - 2 * MARGIN, 1) / width;
    const whole = Math.min(ZOOM.fitted, across, Math.max(view.height - 2 * MARGIN, 1) / height);
    const scale = readable && whole < ZOOM.legible ? Math.min(ZOOM.readable, across) : whole;
    this.move((view.width - width * scale) / 2, Math.max(MARGIN, (view.height - height * scale) / 2), scale);
  }

  /** Pans as little as will bring a box into view, or its start if it is larger than the view. */
  show(box) {
    const shift = (start, length, room) => Math.max(MARGIN - start, Math.min(0, room - MARGIN - start - length));
    const { view, scale } = this;
    this.pan(
      shift(this.x + box.x * scale, box.width * scale, view.width),
      shift(this.y + box.y * scale, box.height * scale, view.height),
    );
  }

  centre(box) {
    const { view } = this;
    const scale = Math.max(this.scale, ZOOM.readable);
    const middle = (start, length, room) => room / 2 - (start + length / 2) * scale;
    this.move(middle(box.x, box.width, view.width), middle(box.y, box.height, view.height), scale);
    this.show(box);
  }

  wheel(event) {
    const zooms = event.ctrlKey || event.metaKey;
    // In a notebook the wheel goes on scrolling the notebook until the reader has clicked on the graph.
    if (!zooms && window.parent !== window && !document.hasFocus()) return;
    event.preventDefault();
    const unit = event.deltaMode === WheelEvent.DOM_DELTA_PIXEL ? 1 : 16;
    const [dx, dy] = [event.deltaX * unit, event.deltaY * unit];
    if (!zooms) return this.pan(-dx, -dy);
    const factor = Math.exp(-Math.max(-30, Math.min(30, dy)) / 120);
    this.zoom(factor, event.clientX - this.view.left, event.clientY - this.view.top);
  }

  press(event) {
    if (event.button !== 0) return;
    this.pointers.set(event.pointerId, { x: event.clientX, y: event.clientY });
    this.dragged = false;
  }

  drag(event) {
    const last = this.pointers.get(event.pointerId);
    if (!last) return;
    const now = { x: event.clientX, y: event.clientY };
    const distance = (a, b) => Math.hypot(a.x - b.x, a.y - b.y);
    if (!this.dragged && distance(now, last) < DRAG_THRESHOLD) return;
    this.dragged = true;
    this.canvas.setPointerCapture(event.pointerId);
    const other = [...this.pointers.values()].find((pointer) => pointer !== last);
    if (other)
      this.zoom(distance(now, other) / distance(last, other), other.x - this.view.left, other.y - this.view.top);
    else this.pan(now.x - last.x, now.y - last.y);
    this.pointers.set(event.pointerId, now);
  }
}
