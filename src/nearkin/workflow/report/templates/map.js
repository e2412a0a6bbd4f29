// The map of rows. Cells and labels reach the page through textContent only.
const data = JSON.parse(document.getElementById("map-data").textContent);
const byId = (id) => document.getElementById(id);
const [plane, slider, reading] = ["plane", "k-slider", "reading"].map(byId);
const SHAPES = [
  "M-1,0a1,1 0 1,0 2,0a1,1 0 1,0 -2,0",
  "M-.9,-.9h1.8v1.8h-1.8z",
  "M0,-1.2L1.1,.9H-1.1z",
  "M0,-1.3L1.1,0L0,1.3L-1.1,0z",
  "M0,1.2L1.1,-.9H-1.1z",
];
// The two counts have no common factor, so each of this many classes has a pair of its own.
const N_STYLES = SHAPES.length * data.colours.length;
const OTHERS = { d: "M-1,-.3h2v.6h-2z", fill: "#aab1b8" };
const ARROWS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };
const SIZE = data.points.length > 2000 ? 2.4 : data.points.length > 500 ? 3 : 4.5;

const ranked = [...data.values].sort((a, b) => a - b);
const ranks = new Map(ranked.map((value, rank) => [value, rank]));
const brief = (amount) => String(Number(amount.toPrecision(4)));
const count = (number) => number.toLocaleString("en");
const [allRows, selection] = [add(plane, "g"), add(plane, "g")];
let places = [];
let chosen = data.first;

function add(parent, tag, attributes = {}) {
  const node = document.createElementNS(plane.namespaceURI, tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  return parent.appendChild(node);
}

// Classes differ in shape as well as colour; amounts go from light to dark.
function style(value) {
  if (!data.classes) {
    return { d: SHAPES[0], fill: `hsl(205 75% ${88 - (70 * ranks.get(value)) / ranked.length}%)` };
  }
  if (value >= N_STYLES) return OTHERS;
  return { d: SHAPES[value % SHAPES.length], fill: data.colours[value % data.colours.length] };
}

function mark(parent, value, [x, y], size) {
  return add(parent, "path", {
    ...style(value),
    transform: `translate(${x} ${y}) scale(${size})`,
    "vector-effect": "non-scaling-stroke",
  });
}

function summarize(near) {
  const values = near.map((row) => data.values[row]);
  const name = (value) => (data.classes ? data.classes[value] : brief(value));
  if (near.length === 1) return `That of its nearest neighbour is ${name(values[0])}.`;
  const opening = `its ${near.length} nearest neighbours`;
  if (!data.classes) return `The average of ${opening} is ${brief(values.reduce((a, b) => a + b) / values.length)}.`;
  const votes = new Map();
  for (const value of values) votes.set(value, (votes.get(value) ?? 0) + 1);
  const tally = [...votes].sort((a, b) => b[1] - a[1]);
  return `Of ${opening}, ${tally.map(([value, n]) => `${n} ${n > 1 ? "are" : "is"} ${name(value)}`).join(", ")}.`;
}

// As the macro `cell` of the page does.
function addCell(line, tag, text) {
  const box = line.appendChild(document.createElement(tag)).appendChild(document.createElement("div"));
  box.textContent = text;
  if (text.length > 24) box.className = text.length > 80 ? "long" : "medium";
  if (text.length > 300) box.tabIndex = 0;
}

function drawSelection() {
  const near = data.neighbours[chosen].slice(0, slider.valueAsNumber);
  selection.replaceChildren();
  for (const row of near) {
    const [[x1, y1], [x2, y2]] = [places[chosen], places[row]];
    add(selection, "line", { x1, y1, x2, y2 });
  }
  for (const row of near) mark(selection, data.values[row], places[row], SIZE + 1.5).classList.add("near");
  mark(selection, data.values[chosen], places[chosen], SIZE + 4).classList.add("chosen");

  const cells = data.cells[chosen];
  const keys = data.header.slice(0, data.keys).map((name, at) => `${name} ${cells[at]}`);
  const target = data.classes ? data.classes[data.values[chosen]] : cells[data.keys];
  byId("k-value").textContent = near.length;
  reading.textContent = `Chosen: ${keys.join(", ")}. Its target is ${target}. ${summarize(near)}`;
  const table = byId("neighbours");
  table.replaceChildren();
  const header = table.createTHead().insertRow();
  for (const name of data.header) addCell(header, "th", name);
  const body = table.createTBody();
  for (const row of [chosen, ...near]) {
    const line = body.insertRow();
    for (const text of data.cells[row]) addCell(line, "td", text);
  }
}

function draw() {
  const [width, height] = [plane.clientWidth - 24, plane.clientHeight - 24];
  places = data.points.map(([x, y]) => [12 + x * width, 12 + (1 - y) * height]);
  allRows.replaceChildren();
  data.values.forEach((value, row) => mark(allRows, value, places[row], SIZE));
  drawSelection();
}

function drawLegend() {
  const addKey = (value, name) => {
    const key = byId("legend").appendChild(document.createElement("li"));
    mark(add(key, "svg", { viewBox: "-1.4 -1.4 2.8 2.8", "aria-hidden": true }), value, [0, 0], 1);
    key.append(name);
  };
  if (!data.classes) {
    const amounts = [0, 0.5, 1].map((at) => ranked[Math.floor(at * (ranked.length - 1))]);
    for (const amount of new Set(amounts)) addKey(amount, brief(amount));
    return;
  }
  const keys = [...data.classes.slice(0, N_STYLES).entries()];
  keys.sort((a, b) => a[1].localeCompare(b[1], "en", { numeric: true }));
  for (const [value, name] of keys) addKey(value, name);
  const nOthers = data.classes.length - N_STYLES;
  if (nOthers > 0) addKey(N_STYLES, `${count(nOthers)} smaller ${nOthers > 1 ? "classes" : "class"}`);
  if (keys.length > 8) {
    const longest = Math.max(...keys.map(([, name]) => name.length));
    byId("legend").className = "many";
    byId("legend").style.columnWidth = `${Math.min(longest + 3, 40)}ch`;
  }
}

function choose(row) {
  chosen = row;
  byId("not-found").textContent = "";
  drawSelection();
}

// Chooses the point whose offset from (x, y) costs least, unless every cost is infinite.
function chooseLeast([x, y], cost) {
  const costs = places.map(([ownX, ownY]) => cost(ownX - x, ownY - y));
  const least = Math.min(...costs);
  if (least < Infinity) choose(costs.indexOf(least));
}

function onKey(event) {
  if (event.altKey || event.ctrlKey || event.metaKey) return;
  const last = places.length - 1;
  // The arrows cannot reach a point that lies under another, but these keys reach every row.
  const inOrder = { Home: 0, End: last, PageUp: Math.max(chosen - 1, 0), PageDown: Math.min(chosen + 1, last) };
  if (event.key in inOrder) {
    choose(inOrder[event.key]);
  } else if (event.key in ARROWS) {
    const [right, down] = ARROWS[event.key];
    const step = event.shiftKey ? 60 : 0;
    chooseLeast(places[chosen], (x, y) => {
      const [ahead, aside] = [x * right + y * down, x * down - y * right];
      return ahead > 0 ? Math.hypot(ahead - step, 2 * aside) : Infinity;
    });
  } else {
    return;
  }
  event.preventDefault();
}

function lookUp(event) {
  event.preventDefault();
  const column = Number(byId("look-up-by").value);
  const wanted = byId("look-up").value.trim();
  const keys = data.cells.map((cells) => cells[column].trim());
  let row = keys.indexOf(wanted);
  if (row < 0) row = keys.findIndex((key) => key.toLowerCase() === wanted.toLowerCase());
  if (row >= 0) return choose(row);
  const sample = keys.length < data.rows ? ` It holds ${count(keys.length)} of the ${count(data.rows)} rows.` : "";
  byId("not-found").textContent = `The map has no row with ${data.header[column]} ${wanted}.${sample}`;
}

plane.addEventListener("click", (event) => {
  const box = plane.getBoundingClientRect();
  chooseLeast([event.clientX - box.left - plane.clientLeft, event.clientY - box.top - plane.clientTop], Math.hypot);
});
plane.addEventListener("keydown", onKey);
slider.addEventListener("input", drawSelection);
byId("look-up-form").addEventListener("submit", lookUp);
window.addEventListener("resize", draw);
drawLegend();
draw();
