// Draws the figures in the style sheet's colours, and again whenever those change.
function draw() {
  const style = getComputedStyle(document.documentElement);
  const colour = (name) => style.getPropertyValue(`--${name}`).trim();
  const source = document.getElementById("figures").textContent;
  const sections = JSON.parse(source.replace(/var\(--(\w+)\)/g, (_, name) => colour(name)));
  const axis = { gridcolor: colour("rule"), zerolinecolor: colour("rule"), automargin: true, fixedrange: true };
  const template = {
    layout: {
      paper_bgcolor: colour("page"),
      plot_bgcolor: colour("page"),
      font: { color: colour("ink"), family: "system-ui, sans-serif", size: 12 },
      colorway: [1, 2, 3, 4, 5, 6, 7, 8, 9].map((n) => colour(`c${n}`)),
      margin: { l: 10, r: 10, t: 10, b: 10 },
      legend: { orientation: "h", x: 0, y: 1.02, yanchor: "bottom", traceorder: "normal" },
      showlegend: true,
      xaxis: axis,
      yaxis: axis,
    },
  };
  for (const [section, figures] of Object.entries(sections)) {
    figures.forEach((figure, index) => {
      const options = { responsive: true, displayModeBar: false };
      Plotly.react(`${section}-${index}`, figure.data, { ...figure.layout, template }, options);
    });
  }
}

draw();
addEventListener("beforeprint", () => {
  document.querySelectorAll("main > .gate details").forEach((details) => (details.open = true));
});
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", draw);
matchMedia("print").addEventListener("change", draw);
