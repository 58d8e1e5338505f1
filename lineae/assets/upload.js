// A button that sends a file to Python in pieces, because Jupyter drops any message above 10 MB.
const PIECE = 2 ** 20;

function render({ model, el }) {
  const input = Object.assign(document.createElement("input"), { type: "file", accept: "image/*", hidden: true });
  const button = Object.assign(document.createElement("button"), { textContent: "Upload" });
  Object.assign(button, { className: "jupyter-widgets jupyter-button widget-button" }).style.width = "auto";
  button.addEventListener("click", () => input.click());
  input.addEventListener("change", async () => {
    const [file] = input.files;
    if (!file) return;
    const sent = file.size > model.get("most_bytes") ? 0 : file.size;
    for (let start = 0; start === 0 || start < sent; start += PIECE) {
      const piece = await file.slice(start, Math.min(sent, start + PIECE)).arrayBuffer();
      model.send({ name: file.name, size: file.size, start }, undefined, [piece]);
    }
    input.value = ""; // or the same file could not be chosen again
  });
  el.append(input, button);
}

export default { render };
