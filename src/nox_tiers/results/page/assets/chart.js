// Laying out and drawing one run on a canvas, and finding what lies under the pointer.
// A lane contains boxes. A box is where a track, which is one worker's life, is drawn in that lane.
// A track is a sequence of pieces, such as tests. A place is a box, with the index of one piece.

const GUTTER = 84; // The lanes' names take this many pixels on the left.
const AXIS = 20;
const LANE_GAP = 5;
const SHORTEST_PAUSE = 0.05; // The cursor skips a gap between tests of fewer seconds than this.
const MARKER = 10; // A failure is drawn at least this many pixels wide and high.
const REACH = 3; // A pointer that misses a bar by this many pixels still hits it.

function piecesOf(track) {
  const spans = track.spans.map(([kind, start, end, label, critical]) => ({
    kind, start, end, label, critical,
  }));
  const pieces = [];
  for (const row of track.tests) {
    const [start, label] = [tests.start[row], tests.id[row]];
    const end = start + tests.seconds[row];
    const body = Math.min(end, start + tests.fixtures[row]);
    const { tone } = outcomeOf(row);
    if (body > start) pieces.push({ kind: "fixture", start, end: body, label, row });
    pieces.push({ kind: tone in KINDS ? tone : "test", start: body, end, label, row });
  }
  for (const [row, start, seconds, outcome] of track.attempts) {
    pieces.push({ kind: "attempt", start, end: start + seconds, label: tests.id[row], row, outcome });
  }
  pieces.push(...spans.filter((span) => span.kind !== "run"));
  pieces.sort((a, b) => a.start - b.start);
  const [start, end] = [spans[0].start, spans.reduce((last, span) => Math.max(last, span.end), 0)];
  const critical = joined(spans.filter((span) => span.critical));
  return { facts: track.facts, critical, start, end, pieces: withPauses(pieces, start, end) };
}

// Joins the spans that touch, because hundreds of small outlines would blacken a lane.
function joined(spans) {
  const stretches = [];
  for (const { start, end } of spans) {
    const last = stretches.at(-1);
    if (last && start - last.end < SHORTEST_PAUSE) last.end = end;
    else stretches.push({ start, end });
  }
  return stretches;
}

function withPauses(pieces, start, end) {
  const all = [];
  let reached = start;
  const pauseUntil = (time) => all.push({ kind: "run", start: reached, end: time, label: "" });
  for (const piece of pieces) {
    if (piece.start - reached >= SHORTEST_PAUSE) pauseUntil(piece.start);
    all.push(piece);
    reached = Math.max(reached, piece.end);
  }
  if (end - reached >= SHORTEST_PAUSE || !all.length) pauseUntil(end);
  return all;
}

const distance = (stretch, time) => Math.max(0, stretch.start - time, time - stretch.end);
const least = (items, cost) => items.reduce((best, item) => (cost(item) < cost(best) ? item : best));

// Finds the piece nearest to a time. Where two overlap, as a download does a test, the later wins.
function placeAt(box, time) {
  const { pieces } = box.track;
  const nearest = least([...pieces].reverse(), (piece) => distance(piece, time));
  return { box, index: pieces.indexOf(nearest) };
}

function tickStep(seconds, count) {
  const steps = [0.001, 0.005, 0.02, 0.1, 0.2, 0.5, 1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 1800];
  return steps.find((step) => seconds / step <= count) ?? Math.ceil(seconds / count / 3600) * 3600;
}

function tickLabel(time, step) {
  if (step < 1) return `${+time.toFixed(3)}s`;
  const hiddenSeconds = time >= 3600 ? time % 60 : 0;
  return duration(time - hiddenSeconds) + (hiddenSeconds ? `${hiddenSeconds}s` : "");
}

// Picks a lane's height so that its thinnest box can still be seen.
function heightFor(boxes, low, high) {
  const thinnest = boxes.reduce((share, box) => Math.min(share, box[2]), 1);
  return Math.round(clamp(9 / thinnest, low, high));
}

class Chart {
  constructor(run, view) {
    Object.assign(this, { run, view, canvas: element("canvas"), lanes: [], height: AXIS });
    this.markers = []; // The failures' markers as last drawn, each with its place.
    const tracks = run.tracks.map(piecesOf);
    // Devices' lanes are equally high, so that equal claims look equal.
    const onDevices = run.lanes.filter((lane) => lane.idle).flatMap((lane) => lane.boxes);
    const deviceHeight = heightFor(onDevices, 30, 80);
    for (const { name, idle, boxes } of run.lanes) {
      const height = idle ? deviceHeight : heightFor(boxes, 18, 54);
      const lane = { name, idle, height, y: this.height };
      lane.boxes = boxes.map(([track, top, share]) => ({
        lane, track: tracks[track], y: lane.y + top * height, height: share * height,
      }));
      this.lanes.push(lane);
      this.height += height + LANE_GAP;
    }
    this.boxes = this.lanes.flatMap((lane) => lane.boxes);
    this.canvas.style.height = `${this.height}px`;
  }

  get pixelsPerSecond() {
    return (this.width - GUTTER) / (this.view.to - this.view.from);
  }

  timeAt(x) {
    return this.view.from + (x - GUTTER) / this.pixelsPerSecond;
  }

  xOf(time) {
    const x = GUTTER + (time - this.view.from) * this.pixelsPerSecond;
    return clamp(x, GUTTER - 20, this.width + 20);
  }

  rectangle(box, { start, end }) {
    const [x, y] = [Math.round(this.xOf(start)), Math.round(box.y)];
    const width = Math.max(1, Math.round(this.xOf(end)) - x);
    return [x, y, width, Math.max(1, Math.round(box.y + box.height) - y - 1)];
  }

  // A failure must be found however short it was, so its bar is enlarged, and kept off the edges.
  markerOf(box, piece) {
    const [x, y, width, height] = this.rectangle(box, piece);
    const high = Math.max(height, MARKER);
    const top = y - (high - height) / 2;
    if (width >= MARKER) return [x, top, width, high];
    return [clamp(x - (MARKER - width) / 2, GUTTER, this.width - MARKER), top, MARKER, high];
  }

  placeUnder(x, y) {
    if (x < GUTTER) return null;
    // A marker is wider than its test, and lies on top of that test's neighbours.
    const marker = this.markers.findLast(({ rectangle: [left, top, width, height] }) => {
      return x >= left - 1 && x <= left + width + 1 && y >= top && y <= top + height;
    });
    if (marker) return marker.place;
    const [time, reach] = [this.timeAt(x), REACH / this.pixelsPerSecond];
    const near = this.boxes.filter(
      (box) => y >= box.y && y < box.y + box.height && distance(box.track, time) <= reach,
    );
    if (!near.length) return null;
    return placeAt(least(near, (box) => distance(box.track, time)), time);
  }

  draw(cursor) {
    this.width = this.canvas.clientWidth;
    const painter = new Painter(this.canvas, this.width, this.height);
    this.drawNames(painter);
    painter.context.rect(GUTTER, 0, this.width, this.height);
    painter.context.clip();
    const end = this.xOf(this.run.seconds);
    for (const { y, height } of this.lanes) painter.block("idle", GUTTER, y, end - GUTTER, height - 1);
    this.drawAxis(painter);
    const shown = this.boxes.filter((box) => this.shows(box.track));
    for (const box of shown) this.drawPieces(painter, box);
    this.markers = [];
    for (const box of shown) this.drawMarks(painter, box);
    if (cursor) this.drawCursor(painter, cursor);
  }

  // The frame goes around a short failure's marker, which is wider than the test.
  drawCursor(painter, { box, index }) {
    const piece = box.track.pieces[index];
    const isMarked = KINDS[piece.kind].sign;
    const [x, y, width, height] = isMarked ? this.markerOf(box, piece) : this.rectangle(box, piece);
    const margin = Math.max(1, (14 - width) / 2);
    const frame = [x - margin, y - 2, width + 2 * margin, height + 4];
    painter.outline("surface", ...frame, 4);
    painter.outline("focus", ...frame, 2.5);
  }

  shows({ start, end }) {
    return end >= this.view.from && start <= this.view.to;
  }

  drawNames(painter) {
    for (const { name, idle, y, height } of this.lanes) {
      const middle = y + height / 2;
      painter.text(painter.fitted(name, GUTTER - 8), 0, middle - (idle ? 7 : 0), idle ? "ink" : "quiet");
      if (idle) painter.text(idle, 0, middle + 7, "quiet");
    }
  }

  drawAxis(painter) {
    const { from, to } = this.view;
    const step = tickStep(to - from, Math.max(2, (this.width - GUTTER) / 70));
    for (let tick = Math.ceil(from / step); tick * step <= to; tick++) {
      const x = Math.round(this.xOf(tick * step));
      painter.rule("line", x, 4, 1, this.height - LANE_GAP - 5);
      if (x < this.width - 36) painter.text(tickLabel(tick * step, step), x + 4, 9, "quiet");
    }
  }

  // A piece on a pixel that is already painted is skipped, so the cost depends only on the width.
  drawPieces(painter, box) {
    painter.block("run", ...this.rectangle(box, box.track));
    let painted = -Infinity;
    for (const piece of box.track.pieces) {
      if (!this.shows(piece) || (piece.kind !== "fetch" && this.xOf(piece.end) < painted)) continue;
      const [x, y, width, height] = this.rectangle(box, piece);
      painter.block(piece.kind, x, y, width > 3 ? width - 1 : width, height);
      painted = Math.max(painted, x + width);
      if (piece.kind === "test" && width > 50 && height >= 13) {
        const name = painter.fitted(piece.label.split("::").pop(), width - 8);
        painter.text(name, x + 4, y + height / 2 + 0.5, "ink");
      }
    }
  }

  // A long attempt is often why a run was slow, so it is named even if its bar is thin.
  nameAttempt(painter, box, piece) {
    const [x, y, width, height] = this.rectangle(box, piece);
    const left = Math.max(x, GUTTER) + 4;
    const text = `${piece.label.split("::").pop()} (${piece.outcome})`;
    const name = painter.fitted(text, x + width - left - 8);
    if (!name) return;
    painter.rule("time-attempt", left, y + height / 2 - 7, painter.widthOf(name) + 4, 14);
    painter.text(name, left + 2, y + height / 2 + 0.5, "ink");
  }

  drawMarks(painter, box) {
    for (const stretch of box.track.critical) {
      if (this.shows(stretch)) painter.outline("ink", ...this.rectangle(box, stretch));
    }
    for (const piece of box.track.pieces) {
      if (piece.kind === "attempt" && this.shows(piece)) this.nameAttempt(painter, box, piece);
    }
    for (const kind of ["warn", "bad"]) {
      let flagged = -Infinity;
      for (const [index, piece] of box.track.pieces.entries()) {
        if (piece.kind !== kind || !this.shows(piece) || this.xOf(piece.end) < flagged + MARKER) continue;
        const rectangle = this.markerOf(box, piece);
        painter.flag(kind, ...rectangle);
        this.markers.push({ rectangle, place: { box, index } });
        flagged = this.xOf(piece.end);
      }
    }
  }
}
