// Reads the dump that the page carries, and starts the viewer and its panels.

import { mountControls } from "./controls.js";
import { byId, fill } from "./dom.js";
import { Inspector } from "./inspector.js";
import { mountMemory } from "./memory.js";
import { mountSearch } from "./search.js";
import { mountSidebar } from "./sidebar.js";
import { Viewer } from "./viewer.js";

const dump = JSON.parse(byId("dump").textContent);
const viewer = new Viewer(dump);
const inspector = new Inspector(viewer);
mountSidebar(viewer);
mountControls(viewer, inspector);
mountSearch(viewer);
mountMemory(viewer, inspector);
byId("failure").hidden = dump.error === null;
fill(byId("failure"), dump.error !== null && `Tracing stopped: ${dump.error.split("\n")[0]}`);

const failed = viewer.pass().leaves.find(({ op }) => op.node.error !== undefined);
if (failed) viewer.reveal(failed);
else viewer.redraw();

// A notebook may give the frame its size late, so the view follows the size until the reader moves it.
function firstView() {
  viewer.fit(true);
  if (failed && viewer.selected) viewer.camera.show(viewer.boxOf(viewer.selected));
  viewer.camera.steered = false;
}
firstView();
window.addEventListener("resize", () => viewer.camera.steered || firstView());
