// Connects the findings, the controls and the caption to the plot.

const FEW_THREADS = 12;
const MARKS_LISTED = 4;
const $ = (id) => document.getElementById(id);
const { texts, timelines } = JSON.parse($("data").textContent);
const plot = new Plot($("plot"), $("axis"));
const decoded = new Map();
let finding = null;

function element(name, className, ...children) {
  const node = Object.assign(document.createElement(name), { className });
  node.append(...children);
  return node;
}

function redraw() {
  plot.draw();
  const bar = $("scrollbar"), share = plot.room / plot.scale / plot.timeline.width;
  bar.style.marginLeft = `${plot.gutter}px`;
  bar.hidden = share > 0.999;
  bar.firstChild.style.width = `${Math.min(100 / share, 1e5)}%`;
  bar.scrollLeft = (plot.left / scrollRange()) * (bar.scrollWidth - bar.clientWidth);
  bar.dataset.set = bar.scrollLeft;
}

function scrollRange() { return Math.max(plot.timeline.width - plot.room / plot.scale, 1e-9); }

function showTimeline(position) {
  if (!decoded.has(position)) decoded.set(position, decode(timelines[position], texts));
  const timeline = decoded.get(position), marks = timeline.marks[finding?.dataset.finding] ?? [];
  $("launch").value = position;
  plot.chosen = null;
  plot.marks = marks.map(([index, label, role, needs]) => {
    const event = timeline.events[index];
    return { event, label, role, box: event.boxes.at(-1), needs: timeline.events[needs] };
  });
  plot.link = finding?.dataset.kind === "data-race" ? "unordered" : null;
  const involved = [...new Set(plot.marks.map(({ event }) => event.thread))];
  const canFocus = involved.length > 0 && timeline.rows.filter((row) => !row.engine).length > FEW_THREADS;
  $("focus-choice").hidden = !canFocus;
  plot.show(timeline, canFocus && $("focus").checked ? involved : null);
  frame();
  redraw();
  $("lanes").scrollTop = (plot.marks[0]?.box.row.y ?? 0) - $("lanes").clientHeight / 2;
  describe(null);
  const kinds = timeline.places.map(([kind]) => (kind === "block" ? "copy" : kind));
  for (const key of document.querySelectorAll(".legend span")) key.hidden = !kinds.includes(key.className);
  $("left-out").textContent = leftOut(timeline);
}

// Brings the marks into view, or else the start.
function frame() {
  const { width } = plot.timeline, starts = plot.marks.map(({ box }) => box.from);
  const cycle = plot.marks.filter(({ needs }) => needs).map(({ box }) => box.to);
  const first = Math.min(...starts), span = Math.max(...starts, ...cycle) - first + 4;
  plot.scale = Math.min(Math.max(plot.room / width, 74), 170, starts.length ? plot.room / span : Infinity);
  plot.left = starts.length ? first + span / 2 - 1.5 - plot.room / plot.scale / 2 : 0;
}

function leftOut({ total, events }) {
  const number = (count) => count.toLocaleString("en"), parts = [];
  if (total > events.length) {
    parts.push(`${number(total - events.length)} of ${number(total)} events are left out. `
      + "Those around each finding are kept, and then the earliest. The figures count them all.");
  }
  if (plot.hiddenThreads) parts.push(`${number(plot.hiddenThreads)} more threads are not drawn.`);
  return parts.join(" ");
}

function describe(event) {
  const where = ({ thread, step, at }) => ` · ${thread}${step && `, grid step ${step}`} · ${at}`;
  const lines = [];
  if (event) {
    const state = event.open ? (event.kind === "wait" ? ", and never ends" : ", and no wait proves it done") : "";
    const scope = event.scope && ` · in ${event.scope}`;
    lines.push(element("p", "", element("b", "", event.name), ` ${event.detail}${state}`, element("span", "muted", where(event) + scope)));
    lines.push(element("p", "", element("code", "", event.source)));
  } else if (plot.marks.length) {
    const summary = plot.link === "unordered" ? "Nothing orders these two accesses."
      : plot.marks.some((mark) => mark.needs) ? "Each arrow leads from a wait to the thread whose signal it lacks." : "";
    lines.push(element("p", "", element("b", "", summary)));
    const groups = [...Map.groupBy(plot.marks, ({ role, label }) => `${role} ${label}`).values()];
    for (const [{ event, label, role }, ...others] of groups.slice(0, MARKS_LISTED)) {
      const place = where(others.length ? { ...event, thread: `${others.length + 1} threads`, step: "" } : event);
      lines.push(element("p", "", element("span", "badge", role || "·"), ` ${label.replace(` (${event.thread})`, "")}`, element("span", "muted", place)));
    }
    if (groups.length > MARKS_LISTED) lines.push(element("p", "muted", `and ${groups.length - MARKS_LISTED} more`));
  } else {
    lines.push(element("p", "muted", "Point at an event for its line. Drag to move; Ctrl and the wheel zoom. Arrows lead from a signal to the wait that it ends."));
  }
  $("caption").replaceChildren(...lines);
}

function choose(card) {
  finding = card;
  $("timeline").className = card?.classList.contains("warning") ? "warning" : "error";
  const position = timelines.findIndex(({ marks }) => card?.dataset.finding in marks);
  showTimeline(position < 0 ? Number($("launch").value) : position);
}

function zoom(factor, x = plot.room / 2) {
  const column = plot.left + x / plot.scale;
  plot.scale = Math.min(plot.scale * factor, 260);
  plot.left = column - x / plot.scale;
  redraw();
}

function move(pixels) {
  plot.left += pixels / plot.scale;
  redraw();
}

function connectPointer(lanes) {
  const eventAt = ({ target }) => plot.timeline.events[target.dataset?.event] ?? null;
  let dragged = null;
  lanes.onpointerdown = (down) => { dragged = { x: down.clientX, event: eventAt(down), isClick: true }; };
  lanes.onpointermove = (pointer) => {
    if (!dragged) return describe(eventAt(pointer) ?? plot.chosen);
    if (dragged.isClick && Math.abs(pointer.clientX - dragged.x) < 3) return;
    move(dragged.x - pointer.clientX);
    dragged = { x: pointer.clientX };
  };
  lanes.onpointerup = () => {
    if (dragged?.isClick) {
      describe(plot.chosen = dragged.event);
      redraw();
    }
    dragged = null;
  };
  lanes.onpointerleave = () => { dragged = null; describe(plot.chosen); };
  lanes.addEventListener("wheel", (wheel) => {
    const zooms = wheel.ctrlKey || wheel.metaKey;
    if (!zooms && Math.abs(wheel.deltaX) <= Math.abs(wheel.deltaY)) return;
    wheel.preventDefault();
    if (zooms) zoom(Math.exp(-wheel.deltaY / 200), wheel.clientX - lanes.getBoundingClientRect().left - plot.gutter);
    else move(wheel.deltaX);
  }, { passive: false });
}

function connectControls() {
  const keys = { ArrowLeft: () => move(-120), ArrowRight: () => move(120), "+": () => zoom(1.6), "-": () => zoom(1 / 1.6) };
  $("lanes").onkeydown = ({ key }) => keys[key]?.();
  $("zoom-in").onclick = keys["+"];
  $("zoom-out").onclick = keys["-"];
  $("zoom-fit").onclick = () => { plot.scale = Math.min(plot.room / plot.timeline.width, 170); redraw(); };
  $("launch").onchange = $("focus").onchange = () => showTimeline(Number($("launch").value));
  $("scrollbar").onscroll = ({ target: bar }) => {
    if (bar.scrollLeft === Number(bar.dataset.set)) return;
    plot.left = (bar.scrollLeft / (bar.scrollWidth - bar.clientWidth)) * scrollRange();
    delete bar.dataset.set;
    plot.draw();
  };
  for (const card of document.querySelectorAll(".finding")) {
    card.ontoggle = () => {
      const open = document.querySelector(".finding[open]");
      if (open !== finding) choose(open);
    };
  }
  addEventListener("resize", redraw);
}

$("theme").onclick = () => {
  const { style } = document.documentElement;
  const isDark = style.colorScheme ? style.colorScheme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  style.colorScheme = isDark ? "light" : "dark";
};

// In a notebook's frame, following such a link would load the notebook's own address.
for (const link of document.querySelectorAll("a[href^='#']")) {
  link.onclick = (click) => {
    click.preventDefault();
    $(link.getAttribute("href").slice(1)).scrollIntoView();
  };
}

if (timelines.length) {
  $("timeline").hidden = false;
  $("launch").append(...timelines.map(({ title }, position) => new Option(title, position)));
  connectPointer($("lanes"));
  connectControls();
  choose(document.querySelector(".finding[open]"));
}
