"""The speed chart, as an SVG that follows the reader's light or dark theme."""

from html import escape

STYLE = (
    "text{font:13px system-ui,sans-serif;fill:#1f2328}.title{font-weight:600}.peer{fill:#9aa4af}.ours{fill:#1a7f64}"
    ".page{fill:#fff}@media(prefers-color-scheme:dark){text{fill:#e6edf3}.page{fill:#0d1117}.peer{fill:#59636e}}"
)


def draw(title: str, panels: dict[str, dict[str, float]]) -> str:
    """A panel for each workload, on a scale of its own. The first bar of each is ours."""
    height = 46 + 24 * max(map(len, panels.values()))
    shapes = [f'<text class="title" x="12" y="22">{escape(title)}</text>']
    for number, (label, rates) in enumerate(panels.items()):
        left, top = 12 + number % 2 * 390, 54 + number // 2 * height
        shapes.append(f'<text class="title" x="{left}" y="{top}">{escape(label)}</text>')
        for row, (server, rate) in enumerate(rates.items()):
            y, width = top + 10 + 24 * row, 230 * rate / max(rates.values())
            kind = "peer" if row else "ours"
            shapes.append(f'<text x="{left}" y="{y + 14}">{escape(server)}</text>')
            shapes.append(f'<rect class="{kind}" x="{left + 84}" y="{y}" width="{width:.0f}" height="18" rx="2"/>')
            shapes.append(f'<text x="{left + 90 + width:.0f}" y="{y + 14}">{rate:.3g}</text>')
    size = f'width="780" height="{30 + height * -(-len(panels) // 2)}"'
    body = "\n".join([f"<style>{STYLE}</style>", f'<rect class="page" {size}/>', *shapes])
    return f'<svg xmlns="http://www.w3.org/2000/svg" {size} role="img">\n{body}\n</svg>\n'
