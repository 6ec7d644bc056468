// Users' text reaches the page only through textContent.
const byId = (id) => document.getElementById(id);
const { nodes, sources, faults } = JSON.parse(byId("data").textContent); // each fault is its first node's position
const AROUND = 25; // nodes shown on either side of the chosen one
const LEFT = 64, RIGHT = 20, TOP = 16, BOTTOM = 24;
let chosen = 0;

function add(parent, tag, className, text = "") {
  const isSvg = parent instanceof SVGElement;
  const child = isSvg ? document.createElementNS(parent.namespaceURI, tag) : document.createElement(tag);
  child.setAttribute("class", className);
  child.textContent = text;
  return parent.appendChild(child);
}

function link(element, index) {
  element.classList.add("link");
  // A click that ends a selection of text is meant for copying.
  element.onclick = () => getSelection().isCollapsed && choose(index);
}

const plot = byId("plot");
const span = () => plot.clientWidth - LEFT - RIGHT;
const xOf = (index) => LEFT + (span() * (index + 0.5)) / nodes.length;

// The axis is logarithmic, with a row for 0 below it, and one above it for null: a NaN or a wrong type.
function drawPlot() {
  const powers = nodes.flatMap((node) => [node.own, node.total]).filter(Boolean).map(Math.log10);
  const high = Math.min(Math.ceil(powers.reduce((a, b) => Math.max(a, b), -7)), 4);
  const low = Math.max(Math.floor(powers.reduce((a, b) => Math.min(a, b), high - 2)), high - 18);
  const step = Math.ceil((high - low) / 5);
  const hasWild = nodes.some((node) => node.own === null || node.total === null);
  const [zero, wild] = [low - step, high + step * hasWild];
  const yAt = (power) => TOP + ((plot.clientHeight - TOP - BOTTOM) * (wild - power)) / (wild - zero);
  const yOf = (error) => yAt(error === null ? wild : error ? Math.min(Math.max(Math.log10(error), low), high) : zero);
  const path = (className, d) => add(plot, "path", className).setAttribute("d", d);
  const label = (text, x, y, anchor) => {
    const element = add(plot, "text", "", text);
    Object.entries({ x, y, "text-anchor": anchor }).forEach(([name, value]) => element.setAttribute(name, value));
  };
  const dots = (test) => nodes.map((node, index) => (test(node) ? `M${xOf(index)} ${yOf(node.own)}h0` : "")).join("");

  plot.replaceChildren();
  const ticks = [[zero, "0"], ...(hasWild ? [[wild, "mismatch"]] : [])];
  for (let power = low; power <= high; power += step) ticks.push([power, `1e${power}`]);
  for (const [power, text] of ticks) {
    path("grid", `M${LEFT} ${yAt(power)}h${span()}`);
    label(text, LEFT - 6, yAt(power) + 4, "end");
  }
  label("first node", LEFT, plot.clientHeight - 6, "start");
  label(`node ${nodes.length}`, LEFT + span(), plot.clientHeight - 6, "end");
  path("total", "M" + nodes.map((node, index) => `${xOf(index)} ${yOf(node.total)}`).join("L"));
  path("own", dots((node) => !node.fault));
  path("fault", dots((node) => node.fault));
  add(plot, "path", "").id = "cursor";
}

// A module's children are drawn when it is first opened.
const newModule = (name, first) => ({ name, first, fault: null, children: new Map() });
const root = newModule("model", 0);
const partsOf = (node) => (node.module ? node.module.split(".") : []);
nodes.forEach((node, index) => {
  let module = root;
  for (const part of [...partsOf(node), null]) {
    if (node.fault) module.fault ??= index;
    if (part === null) break;
    if (!module.children.has(part)) module.children.set(part, newModule(part, index));
    module = module.children.get(part);
  }
  module.isCulprit ||= faults.includes(index);
});

function drawModule(module, parent) {
  module.details = add(parent, "details", "");
  const classes = [module.children.size ? "" : "leaf", module.fault === null ? "" : "fault", module.isCulprit ? "first" : ""];
  module.summary = add(module.details, "summary", `link ${classes.join(" ")}`, module.name);
  module.summary.onclick = (event) => {
    if (module.details.open && module.children.size) return;
    event.preventDefault();
    openModule(module);
    choose(module.fault ?? module.first);
  };
}

function openModule(module) {
  module.children.forEach((child) => child.details || drawModule(child, module.details));
  module.details.open = true;
  return module;
}

function showModule(node) {
  const module = partsOf(node).reduce((parent, part) => openModule(parent).children.get(part), root);
  byId("tree").querySelector(".chosen")?.classList.remove("chosen");
  module.summary.classList.add("chosen");
}

function showSource(node) {
  const [pane, lines] = [byId("source"), sources[node.file]];
  byId("file").textContent = node.file ? `${node.file.split(/[\\/]/).pop()}:${node.line}` : "(not recorded)";
  byId("file").title = node.file;
  // A line that ran several times leads to the run that is nearest.
  const nearest = new Map();
  nodes.forEach((other, index) => {
    const best = nearest.get(other.line) ?? Infinity;
    if (other.file === node.file && Math.abs(index - chosen) < Math.abs(best - chosen)) nearest.set(other.line, index);
  });
  let number = node.line;
  while (number - 1 in lines) number--;
  for (; node.file && number in lines; number++) {
    const row = add(pane, "div", "row", lines[number]);
    row.dataset.number = number;
    if (nearest.has(number)) mark(row, nearest.get(number));
  }
}

function mark(row, index) {
  row.classList.toggle("chosen", index === chosen);
  row.classList.toggle("fault", nodes[index].fault);
  link(row, index);
}

function choose(index) {
  chosen = Math.min(Math.max(index, 0), nodes.length - 1);
  const node = nodes[chosen];
  ["source", "fx", "stablehlo"].forEach((id) => byId(id).replaceChildren());
  for (let at = Math.max(chosen - AROUND, 0); at < Math.min(chosen + AROUND, nodes.length); at++) {
    mark(add(byId("fx"), "div", "row", nodes[at].fx), at);
    const ops = nodes[at].stablehlo || (at === chosen ? `// ${node.name} needs no op of its own` : "");
    if (ops) mark(add(byId("stablehlo"), "div", "row", ops), at);
  }
  showSource(node);
  showModule(node);
  for (const pane of document.querySelectorAll(".pane")) {
    const row = pane.querySelector(".chosen");
    if (row) pane.scrollTop = row.offsetTop - Math.max(pane.clientHeight - row.offsetHeight, 0) / 2;
  }
  byId("cursor").setAttribute("d", `M${xOf(chosen)} ${TOP}V${plot.clientHeight - BOTTOM}`);
  byId("detail").textContent = `${node.name}: ${node.detail}`;
}

plot.onclick = (event) => choose(Math.floor(((event.clientX - plot.getBoundingClientRect().left - LEFT) / span()) * nodes.length));
onkeydown = (event) => {
  const move = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
  if (move) choose(chosen + move);
};
onresize = () => {
  drawPlot();
  choose(chosen);
};
drawModule(root, byId("tree"));
openModule(root);
drawPlot();
document.querySelectorAll(".culprit").forEach((table, at) => faults[at] === null || link(table, faults[at]));
choose(faults.find((index) => index !== null) ?? 0);
