"use strict";
// Draws the part of a timeline that is in view. Users' text only ever goes into text nodes.

const BOX = { thread: 20, engine: 16 };
const BAND = 13;
const MOST_THREADS = 256;
const MOST_ARROWS = 400;
const RIGHT_MARGIN = 70;
const OPEN_COLUMNS = 2;

function shape(parent, name, attributes, text) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", name);
  for (const [key, value] of Object.entries(attributes)) node.setAttribute(key, value);
  if (text !== undefined) node.textContent = text;
  return parent.appendChild(node);
}

const ruler = Object.assign(document.createElement("canvas").getContext("2d"), { font: "11px system-ui, sans-serif" });

function widthOf(text) { return ruler.measureText(text).width; }

// The first of the texts that fits, or else as much of the last as does.
function fitted(width, ...texts) {
  if (width < 24) return "";
  const last = texts.at(-1), whole = texts.find((text) => widthOf(text) <= width);
  if (whole !== undefined) return whole;
  let length = Math.floor((last.length * width) / widthOf(last));
  while (length > 1 && widthOf(`${last.slice(0, length)}…`) > width) length--;
  return `${last.slice(0, length)}…`;
}

function labelOf({ event, row }, width) {
  const { kind, name, detail } = event;
  if (kind === "print" || (kind === "copy" && row.engine)) return fitted(width, detail);
  if (kind === "copy" || (kind === "mma" && !row.engine)) return fitted(width, `start ${name}`, kind === "copy" ? "start" : name);
  const full = `${name} ${detail}`;
  return width > 130 ? fitted(width, full) : fitted(width, full, name);
}

// Gives each logical time that occurs a column, so that what was left out takes no room.
function decode(timeline, texts) {
  const events = timeline.events.map(([place, detail, step, start, end, ...causes], index) => {
    const [kind, name, scope, at, source] = timeline.places[place];
    return { index, kind, name, scope, at, start, causes, open: !end, boxes: [],
             source: texts[source], detail: texts[detail], step: texts[step] };
  });
  const rows = timeline.rows.map(([thread, engine, numbers]) => {
    const row = { thread, engine, boxes: [] };
    for (let i = 0; i < numbers.length; i += 2) {
      const event = events[numbers[i]];
      const box = { event, row, end: numbers[i + 1] };
      event.thread = thread;
      event.boxes.push(box);
      row.boxes.push(box);
    }
    row.hasSteps = !engine && row.boxes.some(({ event }) => event.step !== row.boxes[0].event.step);
    row.hasScopes = !engine && row.boxes.some(({ event }) => event.scope);
    return row;
  });
  const boxes = rows.flatMap((row) => row.boxes);
  const times = [...new Set(boxes.flatMap((box) => [box.event.start, box.event.start + 1, box.end]))];
  times.sort((a, b) => a - b);
  const columns = new Map(times.map((time, column) => [time, column]));
  const extra = events.some((event) => event.open) ? OPEN_COLUMNS : 0;
  for (const box of boxes) {
    box.from = columns.get(box.event.start);
    box.to = columns.get(box.end);
    box.open = box.event.open && box.to === times.length - 1;
    if (box.open) box.to += extra;
  }
  const isCut = timeline.total > events.length;
  const gaps = isCut ? times.flatMap((time, column) => (times[column + 1] > time + 2 ? [column] : [])) : [];
  return { ...timeline, events, rows, times, gaps, width: times.length - 1 + extra };
}

class Plot {
  constructor(svg, axis) {
    Object.assign(this, { svg, axis, left: 0, scale: 64, marks: [], chosen: null, link: null });
  }

  // Shows these threads, or the first of all.
  show(timeline, threads) {
    this.timeline = timeline;
    const all = [...new Set(timeline.rows.map((row) => row.thread))];
    this.threads = new Set((threads ?? all).slice(0, MOST_THREADS));
    this.hiddenThreads = all.length - this.threads.size;
    let y = 0;
    for (const row of timeline.rows) {
      row.y = null;
      if (!this.threads.has(row.thread)) continue;
      row.top = y;
      row.y = y + (row.engine ? 4 : 7 + BAND * (row.hasSteps + row.hasScopes));
      row.height = row.engine ? BOX.engine : BOX.thread;
      y = row.y + row.height + 1;
    }
    this.rows = timeline.rows.filter((row) => row.y !== null);
    this.svg.setAttribute("height", y + 8);
    this.gutter = Math.min(290, Math.max(145, ...[...this.threads].map((name) => 22 + 1.1 * widthOf(name))));
  }

  get room() { return Math.max(this.svg.clientWidth - this.gutter - RIGHT_MARGIN, 50); }

  x(column) { return this.gutter + (column - this.left) * this.scale; }

  // Clamped, since browsers draw huge coordinates badly.
  near(column) { return Math.max(-2000, Math.min(this.x(column), 6000)); }

  draw() {
    this.scale = Math.max(Math.min(this.scale, 260), Math.min(this.room / this.timeline.width, 64));
    this.left = Math.max(0, Math.min(this.left, this.timeline.width - this.room / this.scale));
    this.right = this.left + (this.room + RIGHT_MARGIN) / this.scale;
    this.svg.replaceChildren();
    const head = { id: "head", viewBox: "0 0 8 8", refX: 7, refY: 4, markerWidth: 7, markerHeight: 7 };
    const marker = shape(this.svg, "marker", { ...head, orient: "auto", markerUnits: "userSpaceOnUse" });
    shape(marker, "path", { d: "M0 0L8 4L0 8z" });
    const marked = new Set(this.marks.map((mark) => mark.event));
    this.drawBackground();
    for (const row of this.rows) {
      const boxes = row.boxes.filter((box) => box.to > this.left && box.from < this.right);
      if (row.hasSteps) this.drawBands(row.top + 4, boxes, ({ step }) => step && `step ${step}`);
      if (row.hasScopes) this.drawBands(row.y - BAND - 1, boxes, ({ scope }) => scope);
      this.drawBoxes(row, boxes, marked);
    }
    this.drawArrows();
    this.drawMarks();
    this.drawNames();
    this.drawAxis();
  }

  drawBackground() {
    const own = this.rows.filter((row) => !row.engine), height = this.svg.getAttribute("height");
    own.forEach((row, position) => {
      const bottom = own[position + 1]?.top ?? height - 2;
      if (position % 2) shape(this.svg, "rect", { class: "stripe", y: row.top + 2, width: "100%", height: bottom - row.top });
    });
    for (const column of this.timeline.gaps.filter((each) => each + 1 > this.left && each < this.right)) {
      const gap = shape(this.svg, "rect", { class: "gap", x: this.x(column), width: Math.max(this.scale, 2), height });
      shape(gap, "title", {}, "Events are left out here");
    }
  }

  drawBands(y, boxes, nameOf) {
    for (let first = 0, last = 0; first < boxes.length; first = ++last) {
      const name = nameOf(boxes[first].event), { step } = boxes[first].event;
      const isSame = (event) => nameOf(event) === name && event.step === step;
      while (last + 1 < boxes.length && isSame(boxes[last + 1].event)) last++;
      const from = Math.max(this.x(boxes[first].from) + 1, this.gutter), to = this.near(boxes[last].to) - 1;
      if (!name || to - from < 12) continue;
      shape(this.svg, "path", { class: "band", d: `M${from} ${y + 1}v${BAND - 2}H${to}` });
      shape(this.svg, "text", { class: "band-name", x: from + 3, y: y + 5 }, fitted((to - from) * 1.08, name, name.replace(/^step /, "")));
    }
  }

  drawBoxes(row, boxes, marked) {
    let drawnTo = -Infinity;
    for (const box of boxes) {
      const { event } = box, from = this.near(box.from), to = this.near(box.to);
      const isMarked = marked.has(event) && box === event.boxes.at(-1);
      if (to < drawnTo + 1 && !isMarked) continue;
      const margin = this.scale > 8 ? 1 : 0, width = Math.max(to - from - 2 * margin, 2);
      drawnTo = from + width;
      const flags = [box.open && "open", isMarked && "marked", event === this.chosen && "chosen"].filter(Boolean);
      const attributes = { x: from + margin, y: row.y, width, height: row.height, rx: 3 * margin };
      shape(this.svg, "rect", { ...attributes, class: `event ${event.kind} ${flags.join(" ")}`, "data-event": event.index });
      const start = Math.max(from, this.gutter) + (isMarked ? 15 : 5), room = to - start - 2;
      const label = labelOf(box, room);
      if (label) shape(this.svg, "text", { x: start, y: row.y + row.height / 2 }, label);
    }
  }

  // From each signal, or from the end of each copy, to the wait that it ends.
  drawArrows() {
    const arrows = [];
    for (const row of this.rows.filter((each) => !each.engine)) {
      for (const wait of row.boxes) {
        for (const cause of wait.event.causes) {
          const source = this.timeline.events[cause].boxes.at(-1);
          const isInView = wait.to > this.left && source.from < this.right;
          if (isInView && source.row.y !== null && source.row !== row) arrows.push([source, wait]);
        }
      }
    }
    const isCrowded = arrows.length > MOST_ARROWS || this.scale < 10;
    for (const [source, wait] of arrows) {
      const isChosen = this.chosen === source.event || this.chosen === wait.event, down = source.row.y < wait.row.y;
      const leavesView = source.to < this.left || wait.to > this.right;
      if ((isCrowded || leavesView) && !isChosen) continue;
      const x1 = this.near(Math.max(Math.min(source.to, wait.to) - 0.4, source.from + 0.5)), x2 = this.near(wait.to - 0.15);
      const y1 = source.row.y + (down ? source.row.height - 3 : 3), y2 = wait.row.y + (down ? 4 : wait.row.height - 4);
      shape(this.svg, "path", { class: isChosen ? "arrow chosen" : "arrow", d: `M${x1} ${y1}L${x2} ${y2}` });
    }
  }

  drawMarks() {
    const middle = ({ row }) => row.y + row.height / 2;
    const shown = this.marks.filter(({ box }) => box.row.y !== null);
    if (this.link === "unordered" && shown.length === 2 && shown[0].box !== shown[1].box) {
      const [upper, lower] = shown.map(({ box }) => box).sort((a, b) => a.row.y - b.row.y);
      const between = (Math.max(upper.from, lower.from) + Math.min(upper.to, lower.to)) / 2;
      const [x1, x2] = [upper, lower].map(({ from, to }) => this.near(Math.max(from + 0.5, Math.min(between, to - 0.5))));
      const y = upper.row.y + upper.row.height;
      const rest = upper.row === lower.row ? `Q${(x1 + x2) / 2} ${y + 24} ${x2} ${y}` : `L${x2} ${lower.row.y}`;
      shape(this.svg, "path", { class: "unordered", d: `M${x1} ${y}${rest}` });
    }
    for (const { box, needs } of shown) {
      const other = needs?.boxes[0];
      if (!other || other.row.y === null) continue;
      const x = this.near(box.to), rise = middle(other) - middle(box), bulge = x + Math.min(20 + Math.abs(rise) / 5, 84);
      const from = middle(box) + (rise < 0 ? -4 : 4), to = middle(other) + (rise < 0 ? 4 : -4);
      shape(this.svg, "path", { class: "needs", d: `M${x} ${from}C${bulge} ${from} ${bulge} ${to} ${x + 1} ${to}` });
    }
    for (const { box, role } of shown) {
      const x = this.near(box.from) + 4;
      shape(this.svg, "circle", { class: "pin", cx: x, cy: middle(box), r: 8 });
      shape(this.svg, "text", { class: "pin-number", x, y: middle(box) }, role || "");
    }
  }

  drawNames() {
    shape(this.svg, "rect", { class: "gutter", width: this.gutter - 8, height: "100%" });
    this.rows.forEach((row, position) => {
      if (row.engine && row.engine === this.rows[position - 1].engine) return;
      const place = { x: row.engine ? 12 : 0, y: row.y + row.height / 2, class: row.engine ? "lane muted" : "lane" };
      shape(this.svg, "text", place, row.engine ?? row.thread);
    });
  }

  drawAxis() {
    this.axis.replaceChildren();
    shape(this.axis, "text", { class: "muted", y: 14 }, "logical order, not time");
    const every = Math.ceil(70 / this.scale), { times } = this.timeline;
    for (let column = Math.ceil(this.left / every) * every; column < Math.min(this.right, times.length); column += every) {
      const x = this.x(column);
      shape(this.axis, "path", { class: "tick", d: `M${x} 8V26` });
      shape(this.axis, "text", { class: "muted", x: x + 4, y: 14 }, times[column].toLocaleString("en"));
    }
  }
}
