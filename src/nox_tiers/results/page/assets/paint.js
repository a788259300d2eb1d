// Painting on a canvas. Each kind of activity has a texture or a sign, as well as a colour.

const KINDS = {
  test: { name: "test" },
  fixture: { name: "fixtures", texture: [[0, 2.5, 2, 2.5], [3, 5.5, 5, 5.5]] },
  spare: { name: "start-up, ahead", texture: [[0, 6, 6, 0]] },
  start: { name: "start-up", texture: [[0, 6, 6, 0]] },
  collect: { name: "collection", texture: [[0, 0, 6, 6]] },
  fetch: { name: "download", texture: [[0, 6, 6, 0], [0, 0, 6, 6]] },
  install: { name: "install", texture: [[2.5, 0, 2.5, 6]] },
  setup: { name: "setup", texture: [[2.5, 0, 2.5, 6], [0, 2.5, 6, 2.5]] },
  lease: { name: "waiting for devices", texture: [[0, 2.5, 6, 2.5]] },
  run: { name: "between tests", texture: [[2, 2.5, 3, 2.5]] },
  attempt: { name: "earlier attempt", texture: [[0, 0, 6, 6], [0, 2.5, 6, 2.5]] },
  warn: { name: "flaky or quarantined", sign: "~" },
  bad: { name: "failure", sign: "✕" },
  critical: { name: "critical path" },
  idle: { name: "idle" },
};
const TILE = 6; // A texture is a list of lines on a square tile of this many pixels.

class Painter {
  constructor(canvas, width, height) {
    const ratio = devicePixelRatio;
    canvas.width = Math.round(width * ratio);
    canvas.height = Math.round(height * ratio);
    this.context = canvas.getContext("2d");
    this.context.scale(ratio, ratio);
    this.context.textBaseline = "middle";
    this.style = getComputedStyle(document.body);
    this.context.font = `11px ${this.style.fontFamily}`;
    this.colours = {};
    this.fills = {};
  }

  colour(name) {
    return (this.colours[name] ??= this.style.getPropertyValue(`--${name}`));
  }

  fillOf(kind) {
    const { texture } = KINDS[kind];
    if (!texture) return this.colour(`time-${kind}`);
    const tile = Object.assign(document.createElement("canvas"), { width: TILE, height: TILE });
    const pen = tile.getContext("2d");
    pen.fillStyle = this.colour(`time-${kind}`);
    pen.fillRect(0, 0, TILE, TILE);
    pen.strokeStyle = this.colour("texture");
    for (const [x0, y0, x1, y1] of texture) {
      pen.moveTo(x0, y0);
      pen.lineTo(x1, y1);
    }
    pen.stroke();
    return this.context.createPattern(tile, "repeat");
  }

  block(kind, x, y, width, height) {
    this.context.fillStyle = this.fills[kind] ??= this.fillOf(kind);
    this.context.fillRect(x, y, width, height);
  }

  flag(kind, x, y, width, height) {
    this.block(kind, x, y, width, height);
    this.text(KINDS[kind].sign, x + width / 2, y + height / 2 + 0.5, "surface", "center");
  }

  rule(colour, x, y, width, height) {
    this.context.fillStyle = this.colour(colour);
    this.context.fillRect(x, y, width, height);
  }

  outline(colour, x, y, width, height, weight = 1.5) {
    Object.assign(this.context, { strokeStyle: this.colour(colour), lineWidth: weight });
    this.context.strokeRect(x, y, width, height);
  }

  text(text, x, y, colour, textAlign = "left") {
    Object.assign(this.context, { fillStyle: this.colour(colour), textAlign });
    this.context.fillText(text, x, y);
  }

  widthOf(text) {
    return this.context.measureText(text).width;
  }

  // Shortens a name to fit. It cuts the start, because the end of a test's name says most.
  fitted(text, room) {
    const width = this.widthOf(text);
    if (width <= room) return text;
    const kept = Math.floor((text.length * room) / width) - 2;
    return kept < 6 ? "" : `…${text.slice(-kept)}`;
  }
}

function legendEntry(kind) {
  const swatch = element("canvas");
  const painter = new Painter(swatch, 18, 12);
  if (kind === "critical") painter.outline("ink", 1, 1, 16, 10);
  else if (KINDS[kind].sign) painter.flag(kind, 0, 0, 18, 12);
  else painter.block(kind, 0, 0, 18, 12);
  if (kind === "idle") painter.outline("line", 0.5, 0.5, 17, 11, 1);
  return element("li", "", swatch, KINDS[kind].name);
}
