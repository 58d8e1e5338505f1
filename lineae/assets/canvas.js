// An image with lines on it. Python owns the lines; this draws them, zooms, and reports edits.
const ROW = 6; // x1, y1, x2, y2, colour, style
const [SOLID, DASHED, DOT, FAINT] = [0, 1, 2, 3]; // a dot's x2 is its radius
const REACH = 9; // screen pixels within which an end is grabbed or snapped to
const REPEATING = ["arrowleft", "arrowright", "z", "y"]; // the keys that act again while they are held down

function floats(bytes) {
  return new Float32Array(bytes.buffer.slice(bytes.byteOffset, bytes.byteOffset + bytes.byteLength));
}

function distanceToSegment([x, y], [x1, y1, x2, y2]) {
  const [dx, dy] = [x2 - x1, y2 - y1];
  const along = Math.max(0, Math.min(1, ((x - x1) * dx + (y - y1) * dy) / (dx * dx + dy * dy || 1)));
  return Math.hypot(x - x1 - along * dx, y - y1 - along * dy);
}

// The name under which Python knows a key press, or null for one that is not ours.
function keyName(event) {
  const key = /^(Digit|Numpad)\d$/.test(event.code) ? event.code.at(-1) : event.key.toLowerCase();
  if (event.ctrlKey || event.metaKey) return { z: event.shiftKey ? "y" : "z", y: "y" }[key] ?? null;
  return event.altKey || key === "tab" || (event.shiftKey && key === "enter") || /^f\d+$/.test(key) ? null : key;
}

// Keeps the keys for the widget while any of its controls has the focus. JupyterLab would take X to cut the cell.
function claimKeys(panel, canvas, onKey) {
  if (panel.dataset.lmSuppressShortcuts) return;
  Object.assign(panel, { tabIndex: -1 }).style.outline = "none";
  panel.dataset.lmSuppressShortcuts = "true";
  const toCanvas = () => canvas.focus({ preventScroll: true });
  panel.addEventListener("keydown", (event) => {
    const isOwn = event.target.matches("input, select, [contenteditable], .noUi-handle");
    if (!isOwn && !(event.target.matches("button") && [" ", "Enter"].includes(event.key))) onKey(event);
  });
  panel.addEventListener("click", (event) => event.detail && event.target.closest("button") && toCanvas());
  panel.addEventListener("change", (event) => event.target.matches("select, [type=checkbox]") && toCanvas());
  panel.addEventListener("mouseup", (event) => event.target.closest(".noUi-target") && toCanvas());
}

function render({ model, el }) {
  const canvas = el.appendChild(document.createElement("canvas"));
  const context = canvas.getContext("2d");
  Object.assign(canvas, { className: "lineae-canvas", tabIndex: 0 });
  canvas.style.cssText = "touch-action:none;cursor:crosshair;display:block";
  el.style.overflow = "hidden";
  const bitmaps = {};
  let rows, drag, detailTimer, panel, shownSerial, hidden;
  let view = { left: 0, top: 0, zoom: 1 };

  const row = (index) => rows.subarray(index * ROW, (index + 1) * ROW);
  const ends = (index) => [...row(index).subarray(0, 4)];
  const indices = () => (hidden ? [] : [...Array(rows.length / ROW).keys()]);
  const isSelected = (index) => model.get("selected").includes(index);
  const scale = () => (view.zoom * canvas.width) / model.get("size")[0]; // canvas pixels to one of the image
  const reach = () => (REACH * devicePixelRatio) / scale();
  const send = (event) => model.send({ ...event, serial: shownSerial });

  function fit() {
    const [width, height] = model.get("size");
    const shown = Math.min((el.clientWidth || 640) / width, (model.get("window_share") * innerHeight) / height);
    canvas.style.width = `${Math.max(1, Math.floor(width * shown))}px`;
    [canvas.width, canvas.height] = [width, height].map((side) => Math.max(1, Math.round(side * shown * devicePixelRatio)));
    draw();
  }

  function stroke([x1, y1, x2, y2, colour, style], selected) {
    const unit = devicePixelRatio / scale();
    const paint = model.get("palette")[colour];
    context.fillStyle = paint;
    context.globalAlpha = style === FAINT ? 0.45 : 1;
    context.setLineDash(style === DASHED ? [6 * unit, 4 * unit] : []);
    context.beginPath();
    if (style === DOT) {
      context.arc(x1, y1, x2 * unit, 0, 7);
      return context.fill();
    }
    context.moveTo(x1, y1);
    context.lineTo(x2, y2);
    for (const [width, ink] of selected ? [[6, "white"], [3, paint]] : [[2, paint]]) {
      Object.assign(context, { lineWidth: width * unit, strokeStyle: ink }).stroke();
    }
    if (model.get("editable") && (selected || style === SOLID)) {
      const half = (selected ? 5 : 3) * unit;
      for (const [x, y] of [[x1, y1], [x2, y2]]) context.fillRect(x - half, y - half, 2 * half, 2 * half);
    }
  }

  function draw() {
    context.setTransform(scale(), 0, 0, scale(), -view.left * scale(), -view.top * scale());
    context.globalAlpha = 1;
    context.clearRect(0, 0, ...model.get("size"));
    if (shownSerial !== model.get("serial")) return; // the new image's lines must not appear on the old one
    if (bitmaps.image) context.drawImage(bitmaps.image, 0, 0, ...model.get("size"));
    if (bitmaps.detail) context.drawImage(bitmaps.detail, ...model.get("detail_box"));
    for (const index of indices()) stroke(row(index), isSelected(index));
    if (drag?.moved && drag.kind === "draw") stroke([...drag.start, ...drag.point, model.get("pen"), SOLID], true);
    if (drag?.moved && drag.kind === "box") {
      Object.assign(context, { globalAlpha: 0.3, fillStyle: "dodgerblue" });
      context.fillRect(...drag.anchor, drag.point[0] - drag.anchor[0], drag.point[1] - drag.anchor[1]);
    }
    Object.assign(canvas.dataset, { rows: indices().length, serial: shownSerial, zoom: view.zoom.toFixed(2) });
  }

  async function decode(name) {
    const [bytes, serial] = [model.get(name), model.get("serial")];
    const bitmap = bytes.byteLength ? await createImageBitmap(new Blob([bytes])) : null;
    if (serial !== model.get("serial") || bytes !== model.get(name)) return; // a newer one has arrived meanwhile
    bitmaps[name] = bitmap;
    if (name === "image") shownSerial = serial;
    draw();
  }

  function pointOf(event) {
    const frame = canvas.getBoundingClientRect();
    const unit = canvas.width / frame.width / scale();
    return [view.left + (event.clientX - frame.left) * unit, view.top + (event.clientY - frame.top) * unit];
  }

  // Only the ends of confirmed or selected lines can be grabbed, so that drawing near a proposal draws.
  function nearestEnd(point, except) {
    let best = { gap: reach() };
    for (const index of indices().filter((i) => i !== except && (row(i)[5] === SOLID || isSelected(i)))) {
      for (const end of [0, 1]) {
        const at = [...row(index).subarray(2 * end, 2 * end + 2)];
        const gap = Math.hypot(at[0] - point[0], at[1] - point[1]) - (isSelected(index) ? 1e-3 : 0);
        if (gap < best.gap) best = { gap, index, end, at, line: ends(index) };
      }
    }
    return best;
  }

  function snapped(event, except) {
    const point = pointOf(event).map((value, axis) => Math.max(0, Math.min(model.get("size")[axis], value)));
    return (!event.altKey && nearestEnd(point, except).at) || point;
  }

  function setView({ left, top, zoom }) {
    const [width, height] = model.get("size");
    zoom = Math.max(1, Math.min(zoom, (40 * width) / canvas.width));
    const seen = [width / zoom, height / zoom];
    view = { zoom, left: Math.max(0, Math.min(left, width - seen[0])), top: Math.max(0, Math.min(top, height - seen[1])) };
    draw();
    clearTimeout(detailTimer);
    detailTimer = setTimeout(() => send({ kind: "view", box: [view.left, view.top, ...seen] }), 150);
  }

  function moveView(left, top, zoom) {
    setView({ left, top, zoom });
    if (model.get("linked")) panel?.dispatchEvent(new CustomEvent("lineae-view", { detail: view }));
  }

  function readRows() {
    rows = floats(model.get("rows"));
    if (drag?.kind === "move" && `${ends(drag.index)}` !== `${drag.line}`) drag = null;
    draw();
  }

  function cancelDrag() {
    drag = null;
    readRows();
  }

  function onKey(event) {
    const key = keyName(event);
    if (!key) return;
    event.preventDefault();
    event.stopPropagation();
    if (event.repeat && !REPEATING.includes(key)) return;
    if (drag) return key === "escape" && cancelDrag();
    if (key === "0") return moveView(0, 0, 1);
    if (key === "h") return (hidden = !hidden), draw();
    if (hidden) return (hidden = false), draw(); // nothing is accepted or deleted unseen
    send({ kind: "key", key });
  }

  canvas.addEventListener("wheel", (event) => {
    if (!panel?.contains(document.activeElement) && !event.ctrlKey) return; // the page scrolls until the widget is clicked
    event.preventDefault();
    const [x, y] = pointOf(event);
    const factor = Math.exp(-event.deltaY / 400);
    moveView(x - (x - view.left) / factor, y - (y - view.top) / factor, view.zoom * factor);
  }, { passive: false });

  canvas.addEventListener("pointerdown", (event) => {
    canvas.focus({ preventScroll: true });
    canvas.setPointerCapture(event.pointerId);
    const [start, grabbed] = [snapped(event), nearestEnd(pointOf(event))];
    const [edits, adds] = [model.get("editable") && event.button === 0, event.ctrlKey || event.metaKey];
    const kind = !edits ? "pan" : adds ? "box" : grabbed.at && !event.shiftKey ? "move" : "draw";
    drag = { ...grabbed, kind, start, point: start, anchor: pointOf(event), screen: [event.clientX, event.clientY] };
  });

  canvas.addEventListener("pointermove", (event) => {
    if (!drag) return;
    drag.moved ||= Math.hypot(event.clientX - drag.screen[0], event.clientY - drag.screen[1]) > 3;
    if (!drag.moved) return;
    const [x, y] = pointOf(event);
    if (drag.kind === "pan") return moveView(view.left + drag.anchor[0] - x, view.top + drag.anchor[1] - y, view.zoom);
    drag.point = drag.kind === "box" ? [x, y] : snapped(event, drag.kind === "move" ? drag.index : undefined);
    if (drag.kind === "move") row(drag.index).set(drag.point, 2 * drag.end);
    draw();
  });

  canvas.addEventListener("pointerup", (event) => {
    if (!drag) return;
    const { kind, moved, start, anchor, point, line, end } = drag;
    drag = null;
    if (!moved) {
      const gaps = indices().map((i) => (row(i)[5] === DOT ? Infinity : distanceToSegment(pointOf(event), row(i))));
      const index = Math.min(...gaps) < reach() ? gaps.indexOf(Math.min(...gaps)) : -1;
      send({ kind: "pick", index, lines: index < 0 ? [] : [ends(index)], adds: kind === "box" });
    } else if (kind === "box") {
      const isInside = (value, axis) => (value - anchor[axis % 2]) * (value - point[axis % 2]) <= 0;
      send({ kind: "pick", index: -1, lines: indices().map(ends).filter((one) => one.every(isInside)), adds: false });
      draw();
    } else if (kind !== "pan") {
      hidden = false;
      send({ kind, start, point, line, end });
    }
  });

  canvas.addEventListener("pointercancel", cancelDrag);
  canvas.addEventListener("contextmenu", (event) => (event.preventDefault(), event.stopPropagation()));

  function showImage() {
    [view, drag, hidden, bitmaps.detail] = [{ left: 0, top: 0, zoom: 1 }, null, false, null];
    fit();
    decode("image");
  }

  // The panel around the canvas is known only once the canvas is on the page, which is when it first has a size.
  const resized = new ResizeObserver(() => {
    if (!panel && (panel = el.closest(".lineae-panel"))) {
      claimKeys(panel, canvas, onKey);
      panel.addEventListener("lineae-view", (event) => model.get("linked") && setView(event.detail));
    }
    requestAnimationFrame(fit);
  });
  resized.observe(el);
  addEventListener("resize", fit);
  model.on("change:rows", readRows);
  model.on("change:selected", draw);
  model.on("change:serial", showImage);
  model.on("change:detail", () => decode("detail"));
  readRows();
  showImage();
  return () => (resized.disconnect(), removeEventListener("resize", fit));
}

export default { render };
