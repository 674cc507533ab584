"""Stacked bars as SVG."""

from html import escape

COLOURS = ("#9aa5b1", "#e8a33d", "#3d7de8", "#53b175")
LEFT, WIDTH, ROW = 70, 560, 44


def stacked_bars(bars):
    """`bars` maps a name to its parts in milliseconds, with the same labels in each."""
    scale = WIDTH / max(sum(parts.values()) for parts in bars.values())
    labels = list(next(iter(bars.values())))
    height = 20 + ROW * len(bars) + 20 * len(labels)
    shapes = ['<rect width="100%" height="100%" fill="white"/>']
    for row, (name, parts) in enumerate(bars.items()):
        x, y = LEFT, 12 + ROW * row
        shapes.append(f'<text x="10" y="{y + 20}">{escape(name)}</text>')
        for colour, value in zip(COLOURS, parts.values(), strict=True):
            width = max(value, 0) * scale
            middle = x + width / 2
            shapes.append(
                f'<rect x="{x:.0f}" y="{y}" width="{width:.0f}" height="30" fill="{colour}"/>'
            )
            shapes.append(
                f'<text x="{middle:.0f}" y="{y + 20}" text-anchor="middle">{value:.1f}</text>'
            )
            x += width
        shapes.append(f'<text x="{x + 8:.0f}" y="{y + 20}">{sum(parts.values()):.1f} ms</text>')
    for row, (colour, label) in enumerate(zip(COLOURS, labels, strict=True)):
        y = 12 + ROW * len(bars) + 20 * row
        shapes.append(f'<rect x="{LEFT}" y="{y}" width="12" height="12" fill="{colour}"/>')
        shapes.append(f'<text x="{LEFT + 20}" y="{y + 11}">{escape(label)}</text>')
    size = f'width="{LEFT + WIDTH + 80}" height="{height}"'
    head = (
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
    )
    return "\n".join([head, *shapes, "</svg>"])
