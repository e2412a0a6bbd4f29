// The map of rows. Cells and labels reach the page through textContent only.
const data = JSON.parse(document.getElementById("map-data").textContent);
const [plane, slider] = ["plane", "k-slider"].map((id) => document.getElementById(id));
const SHAPES = [
  "M-1,0a1,1 0 1,0 2,0a1,1 0 1,0 -2,0",
  "M-.9,-.9h1.8v1.8h-1.8z",
  "M0,-1.2L1.1,.9H-1.1z",
  "M0,-1.3L1.1,0L0,1.3L-1.1,0z",
  "M0,1.2L1.1,-.9H-1.1z",
];
const ranked = [...data.values].sort((a, b) => a - b);
const brief = (amount) => String(Number(amount.toPrecision(4)));
let chosen = 0;

function add(parent, tag, attributes = {}) {
  const node = document.createElementNS(plane.namespaceURI, tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  return parent.appendChild(node);
}

// Classes differ in shape as well as colour; amounts go from light to dark.
function mark(parent, value, [x, y], size) {
  const shade = 88 - (70 * ranked.indexOf(value)) / ranked.length;
  return add(parent, "path", {
    d: SHAPES[data.classes ? value % SHAPES.length : 0],
    fill: data.classes ? data.colours[value % data.colours.length] : `hsl(205 75% ${shade}%)`,
    transform: `translate(${x} ${y}) scale(${size})`,
    "vector-effect": "non-scaling-stroke",
  });
}

function place(row) {
  const [x, y] = data.points[row];
  return [12 + x * (plane.clientWidth - 24), 12 + (1 - y) * (plane.clientHeight - 24)];
}

function reading(near) {
  const values = near.map((row) => data.values[row]);
  if (!data.classes) return `average ${brief(values.reduce((a, b) => a + b) / values.length)}`;
  const votes = new Map();
  for (const value of values) votes.set(value, (votes.get(value) ?? 0) + 1);
  const tally = [...votes].sort((a, b) => b[1] - a[1]);
  return `vote ${tally.map(([value, count]) => `${count} for ${data.classes[value]}`).join(", ")}`;
}

function draw() {
  const near = data.neighbours[chosen].slice(0, slider.valueAsNumber);
  const size = data.points.length > 500 ? 3 : 4.5;
  plane.replaceChildren();
  data.values.forEach((value, row) => mark(plane, value, place(row), size));
  for (const row of near) {
    const [[x1, y1], [x2, y2]] = [place(chosen), place(row)];
    add(plane, "line", { x1, y1, x2, y2 });
  }
  for (const row of near) mark(plane, data.values[row], place(row), size + 1).classList.add("near");
  mark(plane, data.values[chosen], place(chosen), size + 3.5).classList.add("chosen");

  const [number, target] = data.cells[chosen];
  document.getElementById("k-value").textContent = near.length;
  document.getElementById("reading").textContent =
    `Row ${number} is ${target}. Its ${near.length} nearest ${reading(near)}.`;
  const table = document.getElementById("neighbours");
  table.replaceChildren();
  [data.header, ...[chosen, ...near].map((row) => data.cells[row])].forEach((cells, line) => {
    const row = table.insertRow();
    for (const cell of cells) {
      row.appendChild(document.createElement(line ? "td" : "th")).textContent = cell;
    }
  });
}

const keys = data.classes
  ? data.classes.slice(0, 12).map((name, value) => [value, name])
  : [0, 0.5, 1].map((at) => ranked[Math.floor(at * (ranked.length - 1))]).map((one) => [one, brief(one)]);
for (const [value, name] of keys) {
  const key = document.getElementById("legend").appendChild(document.createElement("span"));
  mark(add(key, "svg", { viewBox: "-1.4 -1.4 2.8 2.8" }), value, [0, 0], 1);
  key.append(name);
  key.after(" ");
}

plane.addEventListener("click", (event) => {
  const box = plane.getBoundingClientRect();
  const gaps = data.points.map((_, row) => {
    const [x, y] = place(row);
    return Math.hypot(box.left + x - event.clientX, box.top + y - event.clientY);
  });
  chosen = gaps.indexOf(Math.min(...gaps));
  draw();
});
slider.addEventListener("input", draw);
window.addEventListener("resize", draw);
draw();
