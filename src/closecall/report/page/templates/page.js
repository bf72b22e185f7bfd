const all = (root, selector) => [...root.querySelectorAll(selector)];

function enableListing(listing) {
  const [table] = all(listing, "table");
  const [search, select, status, more] = ["input", "select", "[role=status]", "button"].map(
    (selector) => listing.querySelector(selector),
  );
  const page = Number(listing.dataset.page);
  const verdicts = listing.dataset.verdicts.split(" ");
  const original = all(listing, "tbody tr").map((element) => ({
    element,
    verdict: element.querySelector(".chip")?.textContent,
  }));
  const collator = new Intl.Collator("en", { numeric: true });
  const text = (row) =>
    (row.text ??= [...row.element.cells].map((cell) => cell.textContent).join(" ").toLowerCase());
  let rows = original;
  let shown = page;

  function show() {
    const words = search.value.toLowerCase().split(/\s+/).filter(Boolean);
    const kept = rows.filter(
      (row) =>
        (!select.value || row.verdict === select.value) &&
        words.every((word) => text(row).includes(word)),
    );
    table.tBodies[0].replaceChildren(...kept.slice(0, shown).map((row) => row.element));
    const [some, every] = [Math.min(shown, kept.length), kept.length].map((n) => n.toLocaleString("en"));
    status.textContent = `Showing ${some} of ${every}`;
    more.hidden = shown >= kept.length;
  }

  function sortKey(cell) {
    const value = cell.textContent;
    if (cell.firstElementChild) return verdicts.indexOf(value);
    if (!value || !cell.className) return value || null;
    // What is not a number here is "inf" or "nan", which are worse than any number.
    return Number.isNaN(Number(value)) ? Infinity : Number(value);
  }

  function sort(header) {
    const keyed = original.map((row) => [sortKey(row.element.cells[header.cellIndex]), row]);
    const largestFirst = keyed.some(([key]) => typeof key === "number");
    const descending = header.ariaSort ? header.ariaSort === "ascending" : largestFirst;
    for (const other of table.tHead.rows[0].cells) other.ariaSort = null;
    header.ariaSort = descending ? "descending" : "ascending";
    const order = (a, b) =>
      typeof a === "number" && typeof b === "number" ? (a > b) - (a < b) : collator.compare(a, b);
    // Empty cells go last in either direction.
    keyed.sort(([a], [b]) =>
      a === null || b === null ? (a === null) - (b === null) : order(a, b) * (descending ? -1 : 1),
    );
    rows = keyed.map(([, row]) => row);
    show();
  }

  for (const header of table.tHead.rows[0].cells) {
    const button = document.createElement("button");
    button.append(...header.childNodes);
    button.addEventListener("click", () => sort(header));
    header.append(button);
  }
  const present = new Set(original.map((row) => row.verdict));
  select.append(...verdicts.filter((verdict) => present.has(verdict)).map((v) => new Option(v)));
  for (const control of [search, select]) {
    control.addEventListener("input", () => {
      shown = page;
      show();
    });
  }
  more.addEventListener("click", () => {
    shown *= 4;
    show();
  });
  listing.querySelector("details")?.remove();
  show();
}

function enableChart(chart) {
  const plot = chart.querySelector(".plot");
  const reading = chart.querySelector(".reading");
  const points = all(chart, ".readings rect");
  const texts = points.map((point) => point.removeChild(point.firstChild).textContent);
  let at = -1;

  function read(index) {
    points[at]?.classList.remove("read");
    at = Math.max(0, Math.min(index, points.length - 1));
    points[at].classList.add("read");
    reading.textContent = texts[at];
  }

  points.forEach((point, index) => point.addEventListener("pointerenter", () => read(index)));
  plot.addEventListener("keydown", (event) => {
    const index = { ArrowLeft: at - 1, ArrowRight: at + 1, Home: 0, End: Infinity }[event.key];
    if (index === undefined) return;
    event.preventDefault();
    read(index);
  });
  plot.tabIndex = 0;
  reading.hidden = false;
}

function enableTree(tree) {
  for (const button of all(tree, "button")) {
    button.addEventListener("click", () => {
      for (const branch of all(tree, "details")) branch.open = button.value === "open";
    });
  }
}

all(document, ".listing").forEach(enableListing);
all(document, ".chart").forEach(enableChart);
all(document, ".tree").forEach(enableTree);
for (const controls of all(document, ".controls")) controls.hidden = false;

// In a notebook, the frame takes the height of its report.
if (window.frameElement) {
  const fit = () => (frameElement.height = Math.ceil(document.body.getBoundingClientRect().height));
  new ResizeObserver(() => requestAnimationFrame(fit)).observe(document.body);
}
