"""What gradient inversion recovered, as a picture."""

import io
from pathlib import Path

from matplotlib.figure import Figure

from veilfed.agreement.files import write_atomically
from veilfed.attacks.inversion import InversionAttack


def draw_picture(attack: InversionAttack, path: Path) -> None:
    """A PNG: each victim's image beside what was recovered from each kind of update."""
    columns = {"The site's\nimage": attack.images}
    for kind, recovery in attack.updates.items():
        columns[f"From the {kind}\nupdate (MSE {recovery.squared_error:.3f})"] = recovery.images
    figure = Figure(figsize=(1.5 * len(columns), 1.4 * attack.victims + 0.5), layout="constrained")
    grid = figure.subplots(attack.victims, len(columns))
    for column, (title, images) in zip(grid.T, columns.items(), strict=True):
        column[0].set_title(title, fontsize=9)
        for axes, image in zip(column, images, strict=True):
            planes = image.reshape(-1, *image.shape[-2:])
            shown = planes.transpose(1, 2, 0) if len(planes) == 3 else planes.mean(0)
            axes.imshow(shown, cmap="gray", vmin=0, vmax=1, interpolation="nearest")
            axes.set_axis_off()
    picture = io.BytesIO()
    figure.savefig(picture, format="png", dpi=90)
    write_atomically(path, picture.getvalue())
