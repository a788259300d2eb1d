// The timeline's controls. All runs show the same window of time. A click or a key selects a bar,
// which the readout describes. Pointing at a bar only shows a tooltip, and selects nothing.

const UNFOLDED_RUNS = 6;
const NARROWEST_VIEW = 0.02; // In seconds.
const LEAST_DRAG = 5; // A pointer that moves fewer pixels than this has clicked.

const pieceAt = ({ box, index }) => box.track.pieces[index];
const middleOf = ({ start, end }) => (start + end) / 2;

// Steps along a lane. It goes worker by worker, so that every piece of a shared lane is reached.
function along({ box, index }, step) {
  if (box.track.pieces[index + step]) return { box, index: index + step };
  const next = box.lane.boxes[box.lane.boxes.indexOf(box) + step];
  return next && { box: next, index: step > 0 ? 0 : next.track.pieces.length - 1 };
}

// Steps up or down, to the piece that ran at the same time in the next box or lane.
function across(chart, place, step) {
  const [{ box }, time] = [place, middleOf(pieceAt(place))];
  const neighbours = box.lane.boxes.filter(
    (other) => (other.y - box.y) * step > 0 && !distance(other.track, time),
  );
  if (neighbours.length) return placeAt(least(neighbours, (other) => other.y * step), time);
  const lanes = chart.lanes.filter((lane) => lane.boxes.length);
  const boxes = lanes[lanes.indexOf(box.lane) + step]?.boxes;
  const cost = (other) => distance(other.track, time) * 1e6 + other.y * step;
  return boxes && placeAt(least(boxes, cost), time);
}

// Returns the chart and the place of the failure after this place. It goes through all the runs.
function nextFailure(charts, place) {
  const failures = charts.flatMap((chart) => {
    const places = new Map(); // The keys are pieces, so a test on several devices counts once.
    for (const box of chart.boxes) {
      box.track.pieces.forEach((piece, index) => {
        if (piece.kind === "bad" && !places.has(piece)) places.set(piece, { box, index });
      });
    }
    const pieces = [...places.keys()].sort((a, b) => a.start - b.start);
    return pieces.map((piece) => ({ chart, place: places.get(piece) }));
  });
  const current = failures.findIndex((failure) => pieceAt(failure.place) === pieceAt(place));
  return failures[(current + 1) % failures.length];
}

function describe(place) {
  const { lane, track } = place.box;
  const piece = pieceAt(place);
  const isTest = "row" in piece && !["fixture", "attempt"].includes(piece.kind);
  const critical = track.critical.some((stretch) => !distance(stretch, middleOf(piece)));
  const facts = [
    piece.outcome,
    `${duration(piece.end - piece.start)} from ${duration(piece.start)}`,
    lane.name,
    track.facts,
    critical && "on the critical path",
  ];
  return [
    isTest ? badge(outcomeOf(piece.row)) : element("b", "", KINDS[piece.kind].name),
    " ",
    element("code", "", piece.label),
    " ",
    element("span", "quiet", facts.filter(Boolean).join(" · ")),
  ];
}

function linkToRow(row) {
  return Object.assign(element("a", "whole", "Show its row"), { href: addressOf(row) });
}

class Timeline {
  constructor() {
    this.seconds = runs.reduce((most, run) => Math.max(most, run.seconds), NARROWEST_VIEW);
    this.view = { from: 0, to: this.seconds };
    this.charts = runs.map((run) => new Chart(run, this.view));
    this.cursors = new Map(); // The place that was last selected in each chart.
    this.active = null; // The chart whose selection the readout describes.
    this.inSight = new Set();
    // A build may have hundreds of runs, so only those in sight keep their pixels.
    const watcher = new IntersectionObserver((changes) => this.sighted(changes), {
      rootMargin: "600px",
    });
    this.charts.forEach((chart, index) => {
      this.mount(chart, index < UNFOLDED_RUNS);
      watcher.observe(chart.canvas);
    });
    new ResizeObserver(() => this.redraw()).observe(byId("runs"));
    byId("zoom-in").addEventListener("click", () => this.zoomOnCursor(0.5));
    byId("zoom-out").addEventListener("click", () => this.zoomOnCursor(2));
    byId("zoom-all").addEventListener("click", () => this.zoom(Infinity));
    byId("readout").addEventListener("click", (event) => {
      if (!event.target.matches("a") || isShortcut(event) || event.shiftKey) return;
      event.preventDefault();
      this.open(this.cursors.get(this.active));
    });
    // Only an entry of the browser's history that `open` has left has a state. So this is Back.
    addEventListener("hashchange", () => {
      if (!history.state) return;
      scrollTo(0, history.state.scrollY);
      this.active?.canvas.focus({ preventScroll: true });
    });
    addEventListener("scroll", () => this.showTooltip(null), { passive: true });
    document.addEventListener("themechange", () => {
      this.drawLegend();
      this.redraw();
    });
    this.drawLegend();
  }

  mount(chart, open) {
    const { canvas, run } = chart;
    canvas.tabIndex = 0;
    canvas.setAttribute("role", "application");
    const idle = chart.lanes.filter((lane) => lane.idle).map((lane) => `${lane.name} ${lane.idle}`);
    canvas.setAttribute("aria-label", [`Timeline of ${run.name}`, ...idle].join("; "));
    canvas.setAttribute("aria-describedby", "timeline-keys");
    canvas.addEventListener("keydown", (event) => this.pressed(chart, event));
    canvas.addEventListener("focus", () => {
      if (canvas.matches(":focus-visible")) this.choose(chart, this.cursorOf(chart));
    });
    this.followPointer(chart);
    const title = [element("b", "", run.name), " ", element("span", "quiet", run.facts)];
    const folding = element("details", "run", element("summary", "", ...title), canvas);
    folding.open = open;
    byId("runs").append(runs.length > 1 ? folding : canvas);
  }

  followPointer(chart) {
    const { canvas } = chart;
    const under = (event) => chart.placeUnder(event.offsetX, event.offsetY);
    let grabbed = null; // During a drag, this is the time that stays under the pointer.
    let pressedAt = 0;
    canvas.addEventListener("pointerdown", (event) => {
      pressedAt = event.clientX;
      grabbed = chart.timeAt(event.offsetX);
      canvas.setPointerCapture(event.pointerId);
      this.showTooltip(null);
    });
    canvas.addEventListener("lostpointercapture", () => (grabbed = null));
    canvas.addEventListener("pointermove", (event) => {
      if (grabbed === null) this.showTooltip(under(event), event);
      else this.pan(grabbed - chart.timeAt(event.offsetX));
    });
    canvas.addEventListener("pointerleave", () => this.showTooltip(null));
    canvas.addEventListener("click", (event) => {
      if (Math.abs(event.clientX - pressedAt) < LEAST_DRAG) this.choose(chart, under(event));
    });
    canvas.addEventListener("dblclick", (event) => under(event) && this.open(under(event)));
    const turned = (event) => {
      if (event.ctrlKey || event.metaKey) {
        this.zoom(Math.exp(clamp(event.deltaY, -40, 40) / 100), chart.timeAt(event.offsetX));
      } else if (Math.abs(event.deltaX) > Math.abs(event.deltaY)) {
        this.pan(event.deltaX / chart.pixelsPerSecond);
      } else return;
      event.preventDefault();
    };
    canvas.addEventListener("wheel", turned, { passive: false });
  }

  cursorOf(chart) {
    return this.cursors.get(chart) ?? { box: chart.boxes[0], index: 0 };
  }

  pressed(chart, event) {
    const place = this.cursorOf(chart);
    const { boxes } = place.box.lane;
    const go = (target) => target && this.goTo(chart, target);
    const zoom = (factor) => this.zoomOnCursor(factor);
    const action = {
      arrowleft: () => go(along(place, -1)),
      arrowright: () => go(along(place, 1)),
      arrowup: () => go(across(chart, place, -1)),
      arrowdown: () => go(across(chart, place, 1)),
      home: () => go({ box: boxes[0], index: 0 }),
      end: () => go({ box: boxes.at(-1), index: boxes.at(-1).track.pieces.length - 1 }),
      f: () => this.goToNextFailure(chart, place),
      enter: () => this.open(place),
      "+": () => zoom(0.5),
      "=": () => zoom(0.5),
      "-": () => zoom(2),
      0: () => zoom(Infinity),
    }[event.key.toLowerCase()];
    if (!action || isShortcut(event)) return;
    event.preventDefault();
    action();
  }

  open(place) {
    const { row } = pieceAt(place);
    if (row === undefined) return;
    // Back must return to the timeline, and not to a row or a section that the address named.
    history.replaceState({ scrollY }, "", location.href.split("#")[0]);
    location.hash = addressOf(row);
  }

  goToNextFailure(chart, place) {
    const first = this.charts.indexOf(chart);
    const next = nextFailure([...this.charts.slice(first), ...this.charts.slice(0, first)], place);
    if (!next) return;
    next.chart.canvas.closest("details")?.setAttribute("open", "");
    next.chart.canvas.focus({ preventScroll: true });
    this.goTo(next.chart, next.place);
  }

  goTo(chart, place) {
    const middle = middleOf(pieceAt(place));
    const { from, to } = this.view;
    if (middle < from || middle > to) this.pan(middle - (from + to) / 2);
    const y = chart.canvas.getBoundingClientRect().top + place.box.y;
    if (y < 60 || y > innerHeight - 100) scrollBy(0, y - innerHeight / 2);
    this.choose(chart, place);
  }

  choose(chart, place) {
    if (!place) return;
    this.active = chart;
    this.cursors.set(chart, place);
    const [readout, { row }] = [byId("readout"), pieceAt(place)];
    readout.replaceChildren(...describe(place));
    if (row !== undefined) readout.append(" ", linkToRow(row));
    // The readout sticks to the bottom of the window. If it would hide the bar, it goes above it.
    readout.style.bottom = "";
    const barTop = chart.canvas.getBoundingClientRect().top + place.box.y;
    if (readout.getBoundingClientRect().top < barTop + place.box.height) {
      readout.style.bottom = `${innerHeight - barTop + 6}px`;
    }
    this.redraw();
  }

  showTooltip(place, pointer) {
    const tooltip = byId("tooltip");
    tooltip.hidden = !place;
    if (!place) return;
    tooltip.replaceChildren(...describe(place));
    tooltip.style.left = "0"; // It is measured with the whole window's width to wrap in.
    const { width, height } = tooltip.getBoundingClientRect();
    const mostLeft = document.documentElement.clientWidth - width - 4;
    const fitsBelow = pointer.clientY + 18 + height < innerHeight;
    tooltip.style.left = `${clamp(pointer.clientX + 12, 0, mostLeft)}px`;
    tooltip.style.top = `${fitsBelow ? pointer.clientY + 18 : pointer.clientY - 12 - height}px`;
  }

  // Zooms on the selection, unless the reader has dragged that out of sight.
  zoomOnCursor(factor) {
    const piece = this.active && pieceAt(this.cursors.get(this.active));
    if (!piece || !this.active.shows(piece)) return this.zoom(factor);
    const { from, to } = this.view;
    const middle = middleOf({ start: Math.max(from, piece.start), end: Math.min(to, piece.end) });
    const length = clamp((to - from) * factor, NARROWEST_VIEW, this.seconds);
    this.look(middle - length / 2, length);
  }

  zoom(factor, around = (this.view.from + this.view.to) / 2) {
    const { from, to } = this.view;
    const length = clamp((to - from) * factor, NARROWEST_VIEW, this.seconds);
    this.look(around - ((around - from) * length) / (to - from), length);
  }

  pan(seconds) {
    this.look(this.view.from + seconds, this.view.to - this.view.from);
  }

  look(from, length) {
    this.view.from = clamp(from, 0, this.seconds - length);
    this.view.to = this.view.from + length;
    this.redraw();
  }

  sighted(changes) {
    for (const { target, isIntersecting } of changes) {
      if (isIntersecting) this.inSight.add(target);
      else if (this.charts.length > UNFOLDED_RUNS) {
        this.inSight.delete(target);
        target.width = 0;
      }
    }
    this.redraw();
  }

  redraw() {
    this.frame ??= requestAnimationFrame(() => {
      this.frame = null;
      for (const chart of this.charts) {
        const wanted = this.charts.length <= UNFOLDED_RUNS || this.inSight.has(chart.canvas);
        if (!wanted || !chart.canvas.clientWidth) continue;
        chart.draw(chart === this.active && this.cursors.get(chart));
      }
    });
  }

  drawLegend() {
    const used = new Set(["critical", "idle"]);
    for (const box of this.charts.flatMap((chart) => chart.boxes)) {
      for (const piece of box.track.pieces) used.add(piece.kind);
    }
    const kinds = Object.keys(KINDS).filter((kind) => used.has(kind));
    byId("legend").replaceChildren(...kinds.map(legendEntry));
  }
}

const timeline = runs.length ? new Timeline() : null;
