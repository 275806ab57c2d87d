// The filters and the copy buttons. An op's plots are drawn when it is opened, so that a long page loads at once.

const data = JSON.parse(document.getElementById("data").textContent);
const filters = document.getElementById("filters");
const all = (selector) => [...document.querySelectorAll(selector)];
const sections = all("details.op"), findings = all(".finding");
const backends = new Map(data.backends.map(([backend, name], index) => [backend, { name, index }]));
const linked = () => document.getElementById(location.hash.slice(1));

// For each filter, a function that tells whether it keeps a value.
function chosen() {
  const form = new FormData(filters), part = form.get("op").trim().toLowerCase();
  const among = (name) => [name, (value) => !value || form.getAll(name).includes(value)];
  const op = (name) => name.toLowerCase().includes(part);
  return { op, ...Object.fromEntries(["verdict", "standing", "backend", "dtype"].map(among)) };
}

function draw(index) {
  if (!sections[index].open || sections[index].hidden) return;
  const keep = chosen(), { curves, workloads } = data.ops[index], plots = sections[index].querySelector(".plots");
  const kept = (items) => items.filter(({ run: [backend, dtype] }) => keep.backend(backend) && keep.dtype(dtype));
  drawPlots(plots, kept(curves), kept(workloads), data, backends);
}

function filterTables(keep) {
  for (const header of all("th[data-backend]")) {
    const hidden = !(keep.backend(header.dataset.backend) && keep.dtype(header.dataset.dtype));
    if (hidden !== header.hidden) for (const row of header.closest("table").rows) row.cells[header.cellIndex].hidden = hidden;
  }
  for (const row of all(".verdicts tbody tr")) {
    const cells = [...row.querySelectorAll("td[class]")];
    for (const cell of cells) cell.classList.toggle("unticked", !keep.verdict(cell.classList[0]));
    row.hidden = cells.length > 0 && cells.every((cell) => cell.hidden || cell.classList.contains("unticked"));
  }
  all("#overview tbody tr").forEach((row, index) => (row.hidden ||= !keep.op(data.ops[index].name)));
}

// A finding holds a witness for each dtype. It shows the one that the address names, or else the first that is ticked.
function filterFindings(keep) {
  for (const finding of findings) {
    const witnesses = [...finding.children].filter((each) => keep.dtype(each.dataset.dtype));
    const shown = witnesses.includes(linked()) ? linked() : witnesses[0];
    for (const each of finding.children) each.hidden = each !== shown;
    finding.hidden = !shown || !Object.entries(finding.dataset).every(([name, value]) => keep[name](value));
  }
}

function filter() {
  const keep = chosen();
  filterTables(keep);
  filterFindings(keep);
  data.ops.forEach(({ name, runs }, index) => {
    const matches = ([backend, dtype, verdicts]) => keep.backend(backend) && keep.dtype(dtype) && verdicts.some(keep.verdict);
    sections[index].hidden = !(keep.op(name) && runs.some(matches));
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

// A link always arrives, so it clears any filter that hides its target.
function followLink() {
  const target = linked();
  if (sections.includes(target)) target.open = true;
  filter();
  if (target?.closest("[hidden]")) {
    filters.reset();
    filter();
  }
  target?.scrollIntoView();
}

// Whatever the browser scrolls to, a link's target or the keyboard's focus, must stay clear of the filter bar.
function leaveRoomForFilters() {
  const covers = getComputedStyle(filters).position === "sticky";
  document.documentElement.style.scrollPaddingTop = covers ? `${filters.offsetHeight + 12}px` : "0";
}

for (const snippet of all(".snippet")) {
  const button = add(snippet, "button", { type: "button" }, "Copy");
  snippet.querySelector("pre").before(button);
  button.addEventListener("click", () => copy(button, snippet.querySelector("code")));
}
sections.forEach((section, index) => section.addEventListener("toggle", () => draw(index)));
filters.addEventListener("input", filter);
filters.addEventListener("submit", (event) => event.preventDefault());
// The boxes change only after this event.
filters.addEventListener("reset", () => setTimeout(filter));
addEventListener("hashchange", followLink);
// A second click on the same link changes no address.
addEventListener("click", ({ target }) => target.hash && target.hash === location.hash && followLink());
new ResizeObserver(leaveRoomForFilters).observe(filters);
leaveRoomForFilters();
followLink();
