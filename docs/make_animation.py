"""Writes the README's animation from the starters. Run it from the project's root: python -m docs.make_animation"""

from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

from benchmarks.commands.walk import STARTERS, load_players
from benchmarks.commands.walk.session import Walk

OUT = Path(__file__).with_name("remembering.webp")
KEYS = ["wait", *["left"] * 3, "w", *["left"] * 3, "wait", *["right"] * 3, "s", *["right"] * 3]
"""Turn half-way round, and back again."""
ZOOM, CAPTION_HEIGHT, MILLISECONDS = 3, 22, 250


def main(out: Path = OUT) -> None:
    players = load_players(STARTERS, ["window"])
    walk = Walk(players)
    captions = ["the truth", *(player.name for player in players)]
    frames = []
    for moment in (moment for keys in KEYS for moment in walk.step(keys)):
        picture = Image.fromarray(moment.picture.numpy())
        width, height = ZOOM * picture.width, ZOOM * picture.height
        frame = Image.new("RGB", (width, height + CAPTION_HEIGHT), "white")
        frame.paste(picture.resize((width, height), Image.Resampling.BICUBIC), (0, CAPTION_HEIGHT))
        pen = ImageDraw.Draw(frame)
        for number, caption in enumerate(captions):
            left = number * width // len(captions)
            pen.text((left + 6, 3), caption, fill="black", font=ImageFont.load_default(14))
            pen.line([(left, 0), (left, frame.height)], fill="white", width=3)
        frames.append(frame)
    frames[0].save(out, save_all=True, append_images=frames[1:], duration=MILLISECONDS, loop=0, quality=70)


if __name__ == "__main__":
    main()
