// An image with lines on it. Python owns the lines; this draws them, zooms, and reports edits.
const ROW = 6; // x1, y1, x2, y2, colour, style
const [SOLID, DASHED, DOT, FAINT] = [0, 1, 2, 3]; // a dot's x2 is its radius
const REACH = 9; // screen pixels within which an end is grabbed or snapped to

function floats(bytes) {
  return new Float32Array(bytes.buffer.slice(bytes.byteOffset, bytes.byteOffset + bytes.byteLength));
}

function distanceToSegment([x, y], [x1, y1, x2, y2]) {
  const [dx, dy] = [x2 - x1, y2 - y1];
  const along = Math.max(0, Math.min(1, ((x - x1) * dx + (y - y1) * dy) / (dx * dx + dy * dy || 1)));
  return Math.hypot(x - x1 - along * dx, y - y1 - along * dy);
}

function render({ model, el }) {
  const canvas = el.appendChild(document.createElement("canvas"));
  const context = canvas.getContext("2d");
  Object.assign(canvas, { className: "lineae-canvas", tabIndex: 0 });
  canvas.style.cssText = "max-width:100%;touch-action:none;cursor:crosshair;display:block";
  canvas.dataset.lmSuppressShortcuts = "true"; // or JupyterLab takes the keys for its own commands
  const bitmaps = {};
  let rows, view, drag, detailTimer;

  const row = (index) => rows.subarray(index * ROW, (index + 1) * ROW);
  const indices = () => [...Array(rows.length / ROW).keys()];
  const screenPixel = () => canvas.width / (canvas.clientWidth || canvas.width) / view.scale; // in image pixels

  function fit() {
    const [width, height] = model.get("size");
    const shown = model.get("side") / Math.max(width, height);
    canvas.style.width = `${Math.round(width * shown)}px`;
    [canvas.width, canvas.height] = [width, height].map((side) => Math.round(side * shown * devicePixelRatio));
    view = { left: 0, top: 0, scale: canvas.width / width };
    draw();
  }

  function stroke([x1, y1, x2, y2, colour, style], selected) {
    const unit = devicePixelRatio / view.scale;
    context.strokeStyle = context.fillStyle = model.get("palette")[colour];
    context.globalAlpha = style === FAINT ? 0.35 : 1;
    context.lineWidth = (selected ? 3.5 : 1.8) * unit;
    context.setLineDash(style === DASHED ? [6 * unit, 4 * unit] : []);
    context.beginPath();
    if (style === DOT) {
      context.arc(x1, y1, x2 * unit, 0, 7);
      return context.fill();
    }
    context.moveTo(x1, y1);
    context.lineTo(x2, y2);
    context.stroke();
    if (model.get("editable")) {
      const half = (selected ? 4 : 2) * unit;
      for (const [x, y] of [[x1, y1], [x2, y2]]) context.fillRect(x - half, y - half, 2 * half, 2 * half);
    }
  }

  function draw() {
    context.setTransform(view.scale, 0, 0, view.scale, -view.left * view.scale, -view.top * view.scale);
    context.globalAlpha = 1;
    context.clearRect(0, 0, ...model.get("size"));
    if (bitmaps.image) context.drawImage(bitmaps.image, 0, 0, ...model.get("size"));
    if (bitmaps.detail) context.drawImage(bitmaps.detail, ...model.get("detail_box"));
    for (const index of indices()) stroke(row(index), index === model.get("selected"));
    if (drag?.kind === "draw") stroke([...drag.start, ...drag.point, 0, SOLID], true);
    canvas.dataset.rows = rows.length / ROW;
  }

  async function decode(name) {
    const bytes = model.get(name);
    const bitmap = bytes.byteLength ? await createImageBitmap(new Blob([bytes])) : null;
    if (bytes === model.get(name)) bitmaps[name] = bitmap; // unless a newer one has arrived meanwhile
    draw();
  }

  function pointOf(event) {
    const frame = canvas.getBoundingClientRect();
    const unit = canvas.width / frame.width / view.scale;
    return [view.left + (event.clientX - frame.left) * unit, view.top + (event.clientY - frame.top) * unit];
  }

  function nearestEnd(point, except) {
    let best = { gap: REACH * screenPixel() };
    for (const index of indices().filter((index) => index !== except)) {
      for (const end of [0, 1]) {
        const at = [...row(index).subarray(2 * end, 2 * end + 2)];
        // Of ends that meet, the selected line's is the one to grab.
        const gap = Math.hypot(at[0] - point[0], at[1] - point[1]) - (index === model.get("selected") ? 1e-3 : 0);
        if (gap < best.gap) best = { gap, index, end, at };
      }
    }
    return best;
  }

  function snapped(event, except) {
    const point = pointOf(event).map((value, axis) => Math.max(0, Math.min(model.get("size")[axis], value)));
    return (!event.altKey && nearestEnd(point, except).at) || point;
  }

  function moveView(left, top, scale) {
    const [width, height] = model.get("size");
    scale = Math.max(canvas.width / width, Math.min(scale, 40));
    const seen = [canvas.width / scale, canvas.height / scale];
    view = { scale, left: Math.max(0, Math.min(left, width - seen[0])), top: Math.max(0, Math.min(top, height - seen[1])) };
    draw();
    clearTimeout(detailTimer);
    detailTimer = setTimeout(() => model.send({ kind: "view", box: [view.left, view.top, ...seen] }), 150);
  }

  canvas.addEventListener("wheel", (event) => {
    if (document.activeElement !== canvas && !event.ctrlKey) return; // the page scrolls until the image is clicked
    event.preventDefault();
    const [x, y] = pointOf(event);
    const factor = Math.exp(-event.deltaY / 400);
    moveView(x - (x - view.left) / factor, y - (y - view.top) / factor, view.scale * factor);
  }, { passive: false });

  canvas.addEventListener("pointerdown", (event) => {
    canvas.focus({ preventScroll: true });
    canvas.setPointerCapture(event.pointerId);
    const [start, grabbed] = [snapped(event), nearestEnd(pointOf(event))];
    const edits = model.get("editable") && event.button === 0;
    const kind = !edits ? "pan" : grabbed.at && !event.shiftKey ? "move" : "draw";
    drag = { ...grabbed, kind, start, point: start, anchor: pointOf(event), screen: [event.clientX, event.clientY] };
  });

  canvas.addEventListener("pointermove", (event) => {
    if (!drag) return;
    drag.moved ||= Math.hypot(event.clientX - drag.screen[0], event.clientY - drag.screen[1]) > 3;
    if (!drag.moved) return;
    const [x, y] = pointOf(event);
    if (drag.kind === "pan") return moveView(view.left + drag.anchor[0] - x, view.top + drag.anchor[1] - y, view.scale);
    drag.point = snapped(event, drag.kind === "move" ? drag.index : undefined);
    if (drag.kind === "move") row(drag.index).set(drag.point, 2 * drag.end);
    draw();
  });

  canvas.addEventListener("pointerup", (event) => {
    const { kind, moved, start, point, index, end } = drag ?? {};
    drag = null;
    if (moved && kind !== "pan") return model.send({ kind, start, point, index, end, serial: model.get("serial") });
    if (moved) return;
    const gaps = indices().map((i) => (row(i)[5] === DOT ? Infinity : distanceToSegment(pointOf(event), row(i))));
    const least = Math.min(...gaps);
    model.send({ kind: "pick", index: least < REACH * screenPixel() ? gaps.indexOf(least) : -1, serial: model.get("serial") });
  });

  canvas.addEventListener("keydown", (event) => {
    if (event.key === "Tab") return;
    event.preventDefault();
    event.stopPropagation();
    if (event.key === "0") moveView(0, 0, 0);
    else model.send({ kind: "key", key: event.key.toLowerCase() });
  });
  canvas.addEventListener("contextmenu", (event) => (event.preventDefault(), event.stopPropagation()));

  const readRows = () => (rows = floats(model.get("rows")));
  model.on("change:rows", () => (readRows(), draw()));
  model.on("change:selected", draw);
  model.on("change:serial", () => (fit(), decode("image")));
  model.on("change:detail", () => decode("detail"));
  readRows();
  fit();
  decode("image");
}

export default { render };
