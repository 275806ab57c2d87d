// The filters and the copy buttons. An op's plots are drawn when it is opened, so that a long page loads at once.

const data = JSON.parse(document.getElementById("data").textContent);
const filters = document.getElementById("filters");
const all = (selector) => [...document.querySelectorAll(selector)];
const backends = all("#filters [name=backend]").map((box) => box.value);
const sections = all("details.op"), findings = all(".finding");

function chosen() {
  const form = new FormData(filters), part = form.get("op").trim().toLowerCase();
  const among = (name) => (value) => !value || form.getAll(name).includes(value);
  const op = (name) => name.toLowerCase().includes(part);
  return { op, verdict: among("verdict"), backend: among("backend"), dtype: among("dtype") };
}

function draw(index) {
  if (!sections[index].open || sections[index].hidden) return;
  const keep = chosen(), curves = data.ops[index].curves.filter(({ run }) => keep.backend(run[0]) && keep.dtype(run[1]));
  drawPlots(sections[index].querySelector(".plots"), curves, data, (backend) => backends.indexOf(backend));
}

function filter() {
  const keep = chosen(), rows = all("#overview tbody tr");
  for (const header of all("th[data-backend]")) {
    const hidden = !(keep.backend(header.dataset.backend) && keep.dtype(header.dataset.dtype));
    if (hidden !== header.hidden) for (const row of header.closest("table").rows) row.cells[header.cellIndex].hidden = hidden;
  }
  for (const finding of findings) {
    const { op, verdict, backend, dtype } = finding.dataset;
    finding.hidden = !(keep.op(op) && keep.verdict(verdict) && keep.backend(backend) && dtype.split(" ").some(keep.dtype));
  }
  data.ops.forEach(({ name, runs }, index) => {
    const matches = ([backend, dtype, verdicts]) => keep.backend(backend) && keep.dtype(dtype) && verdicts.some(keep.verdict);
    rows[index].hidden = sections[index].hidden = !(keep.op(name) && runs.some(matches));
    draw(index);
  });
  const count = (items) => `${items.filter((item) => !item.hidden).length} of ${items.length}`;
  document.getElementById("shown").value = `Showing ${count(sections)} ops and ${count(findings)} findings`;
}

async function copy(button, code) {
  getSelection().selectAllChildren(code);
  try {
    await navigator.clipboard.writeText(code.textContent);
    button.textContent = "Copied";
  } catch {
    // Browsers withhold the clipboard from a page on plain HTTP.
    button.textContent = "Selected: now press Ctrl+C";
  }
}

function openLinked() {
  const section = sections.find((each) => `#${each.id}` === location.hash);
  if (section) section.open = true;
}

for (const snippet of all(".snippet")) {
  const button = add(snippet, "button", { type: "button" }, "Copy");
  snippet.querySelector("pre").before(button);
  button.addEventListener("click", () => copy(button, snippet.querySelector("code")));
}
sections.forEach((section, index) => section.addEventListener("toggle", () => draw(index)));
filters.addEventListener("input", filter);
filters.addEventListener("submit", (event) => event.preventDefault());
addEventListener("hashchange", openLinked);
openLinked();
filter();
