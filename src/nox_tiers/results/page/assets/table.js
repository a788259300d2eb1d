// The table of tests. It searches and sorts the rows' indexes, and puts only one page of rows in
// the document. The columns after the first two come from table_data.py.

const PAGE_SIZE = 100;

const OUTCOME_COLUMN = {
  name: "outcome",
  heading: "Outcome",
  kind: "outcome",
  filter_label: "All outcomes",
  is_searched: true,
  is_shown: true,
  texts: tests.outcomes.map((outcome) => outcome.name),
  picks: tests.outcome,
};
const ID_COLUMN = { name: "id", heading: "Test", kind: "id", is_shown: true, values: tests.id };
const COLUMNS = [OUTCOME_COLUMN, ID_COLUMN, ...tests.columns];
const SHOWN_COLUMNS = COLUMNS.filter((column) => column.is_shown);

const addressOf = (row) => `#test-${row}`;
const isTime = (column) => ["moment", "duration"].includes(column.kind);
const lowered = (texts) => texts.map((text) => text.toLowerCase());

function rowInAddress() {
  const row = Number(location.hash.match(/^#test-(\d+)$/)?.[1]);
  return row < tests.id.length ? row : null;
}

// "--shard-id 1" counts as one word, since a lone "1" would match almost any test. The bracket that
// follows it in the shard's name keeps it from matching shard 10.
function wordsOf(query) {
  const words = query.toLowerCase().match(/--shard-id[ =]\d+|\S+/g) ?? [];
  return words.map((word) => word.replace(/^--shard-id[ =](\d+)$/, "--shard-id $1)"));
}

class TestTable {
  constructor() {
    this.search = byId("search");
    this.headings = new Map(SHOWN_COLUMNS.map((column) => [column, this.addHeading(column)]));
    const filtered = COLUMNS.filter((column) => column.filter_label);
    this.menus = new Map(filtered.map((column) => [column, this.addMenu(column)]));
    this.searchable = null; // The texts in lower case, which the first search makes.
    this.listen();
    this.sortBy(OUTCOME_COLUMN);
    this.followAddress();
  }

  addHeading(column) {
    const heading = element("th", isTime(column) ? "number" : "", element("button", "", column.heading));
    heading.scope = "col";
    heading.dataset.sort = column.name;
    heading.addEventListener("click", () => this.sortBy(column));
    return byId("headings").appendChild(heading);
  }

  addMenu(column) {
    const menu = element("select", "", new Option(column.filter_label, ""));
    menu.id = `only-${column.name}`;
    menu.setAttribute("aria-label", column.heading);
    const ranks = ranksOf(column);
    const picks = [...new Set(column.picks)].sort((a, b) => ranks[a] - ranks[b]);
    for (const pick of picks) {
      if (column.texts[pick]) menu.add(new Option(column.texts[pick], pick));
    }
    menu.hidden = picks.length < 2;
    menu.addEventListener("change", () => this.filter());
    byId("shown").before(menu);
    return menu;
  }

  listen() {
    this.search.addEventListener("input", () => this.filter());
    byId("previous").addEventListener("click", () => this.turnTo(this.page - 1));
    byId("next").addEventListener("click", () => this.turnTo(this.page + 1));
    for (const chip of document.querySelectorAll("[data-outcome]")) {
      chip.addEventListener("click", () => {
        this.clear();
        this.menus.get(OUTCOME_COLUMN).value = OUTCOME_COLUMN.texts.indexOf(chip.dataset.outcome);
        this.filter();
      });
    }
    addEventListener("hashchange", () => this.followAddress());
    document.addEventListener("keydown", (event) => {
      if (event.key !== "/" || event.target === this.search || isShortcut(event)) return;
      event.preventDefault();
      this.search.focus();
    });
  }

  clear() {
    this.search.value = "";
    for (const menu of this.menus.values()) menu.value = "";
  }

  sortBy(column) {
    this.descending = column === this.sortedBy ? !this.descending : column.kind === "duration";
    this.sortedBy = column;
    const keys = sortKeys(column);
    const sign = this.descending ? -1 : 1;
    this.order = keys.map((_, row) => row);
    this.order.sort((a, b) => (keys[a] < keys[b] ? -sign : keys[a] > keys[b] ? sign : 0));
    for (const heading of this.headings.values()) heading.removeAttribute("aria-sort");
    this.headings.get(column).setAttribute("aria-sort", this.descending ? "descending" : "ascending");
    this.filter();
  }

  filter() {
    const conditions = wordsOf(this.search.value).map((word) => this.mentions(word));
    for (const [column, menu] of this.menus) {
      const wanted = Number(menu.value);
      if (menu.value) conditions.push((row) => column.picks[row] === wanted);
    }
    this.matches = conditions.reduce((rows, condition) => rows.filter(condition), this.order);
    this.turnTo(0);
  }

  // Returns a test for whether a row has the word. A text that many rows share is searched once.
  mentions(word) {
    const columns = [...COLUMNS.filter((column) => column.is_searched), tests.message];
    this.searchable ??= { ids: lowered(tests.id), pools: columns.map(({ texts }) => lowered(texts)) };
    const { ids, pools } = this.searchable;
    const hits = pools
      .map((texts, index) => [texts.map((text) => text.includes(word)), columns[index].picks])
      .filter(([hasWord]) => hasWord.includes(true));
    return (row) => ids[row].includes(word) || hits.some(([hasWord, picks]) => hasWord[picks[row]]);
  }

  turnTo(page) {
    const total = this.matches.length;
    const last = Math.max(0, Math.ceil(total / PAGE_SIZE) - 1);
    this.page = clamp(page, 0, last);
    const first = this.page * PAGE_SIZE;
    const shown = this.matches.slice(first, first + PAGE_SIZE);
    byId("rows").replaceChildren(...shown.map(testRow));
    byId("shown").textContent = total
      ? `${grouped(first + 1)}–${grouped(first + shown.length)} of ${grouped(total)}`
      : "No test matches";
    // A button that is truly disabled would drop the keyboard's focus.
    byId("previous").setAttribute("aria-disabled", this.page === 0);
    byId("next").setAttribute("aria-disabled", this.page === last);
  }

  // The timeline opens a row through the page's address, so Back works and a row can be linked to.
  followAddress() {
    const row = rowInAddress();
    if (row === null) return;
    this.clear();
    this.filter();
    const position = this.matches.indexOf(row);
    this.turnTo(Math.floor(position / PAGE_SIZE));
    const opener = byId("rows").children[position % PAGE_SIZE].querySelector("button");
    opener.click();
    opener.focus({ preventScroll: true });
    opener.scrollIntoView({ block: "center" });
  }
}

// Returns the place of each of a column's texts in sorted order. "2nd" comes before "10th".
function ranksOf({ kind, texts }) {
  const order = [...texts.keys()]; // Outcomes are in order already, with the worst first.
  const { compare } = new Intl.Collator("en", { numeric: true });
  if (kind === "text") order.sort((a, b) => compare(texts[a], texts[b]));
  const ranks = [];
  order.forEach((pick, rank) => (ranks[pick] = rank));
  return ranks;
}

function sortKeys(column) {
  if (column.texts) {
    const ranks = ranksOf(column);
    return column.picks.map((pick) => ranks[pick]);
  }
  return column.values.map((value) => value ?? (column.kind === "duration" ? 0 : Infinity));
}

function cell(column, row) {
  if (column.kind === "outcome") return element("td", "", badge(outcomeOf(row)));
  if (column.kind === "id") return element("td", "name", element("button", "opener", tests.id[row]));
  const made = element("td", isTime(column) ? "number" : "whole");
  made.classList.toggle("quiet", column !== SHOWN_COLUMNS.at(-1));
  made.dataset.label = column.heading;
  if (!isTime(column)) made.textContent = pooled(column, row);
  else if (column.values[row] !== null) made.textContent = duration(column.values[row]);
  return made;
}

function testRow(row) {
  const line = element("tr", "", ...SHOWN_COLUMNS.map((column) => cell(column, row)));
  const opener = line.querySelector(".opener");
  opener.setAttribute("aria-expanded", false);
  opener.addEventListener("click", () => {
    const wasOpen = opener.getAttribute("aria-expanded") === "true";
    opener.setAttribute("aria-expanded", !wasOpen);
    if (wasOpen) line.nextElementSibling.remove();
    else line.after(detailRow(row));
  });
  return line;
}

function detailRow(row) {
  const details = element("td", "", element("p", "quiet", pooled(tests.facts, row)));
  details.colSpan = SHOWN_COLUMNS.length;
  const [message, command] = [pooled(tests.message, row), tests.rerun[row]];
  if (message) details.appendChild(element("pre", "", message)).tabIndex = 0;
  if (command) {
    const copy = element("button", "copy", "Copy");
    details.append(element("div", "command", element("code", "", command), copy));
  }
  return element("tr", "detail", details);
}

if (byId("tests")) new TestTable();
