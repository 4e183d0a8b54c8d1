"""Time and peak memory of each feature, beside its baseline. Run it on an idle machine; it resumes by part.

python -m benchmarks.speed DATA [--parts masks prediction]
"""

from itertools import product

from benchmarks.speed import commands, interfaces, prior, scale, steps
from benchmarks.speed.measurement import COLUMNS
from benchmarks.tables import store_table
from benchmarks.tasks import Task, create_parser
from nnunet_mlm.io.files import read_json, remove_path, write_json
from nnunet_mlm.runtime.devices import select_device

PARTS = {
    "small": steps.measure_small_adaptation,
    "large": steps.measure_large_adaptation,
    "trainers": interfaces.measure_trainers,
    "prediction": commands.measure_prediction,
    "tiles": commands.measure_standard_prediction,
    "masks": commands.measure_mask_commands,
    "compare": interfaces.measure_comparison,
    "start": commands.measure_startup,
    "prior": prior.measure_time_to_dice,
    "prior-step": prior.measure_prior_step,
    "cases": scale.measure_case_scaling,
    "classes": scale.measure_class_scaling,
}
COMMAND_PARTS = ["prediction", "masks"]
TABLE_PARTS = {"speed-commands": COMMAND_PARTS, "speed": [part for part in PARTS if part not in COMMAND_PARTS]}


def main():
    parser = create_parser(__doc__)
    parser.add_argument("--parts", nargs="*", choices=PARTS, default=list(PARTS), help="none only stores the tables")
    args = parser.parse_args()
    for part in args.parts:
        directory = args.out.resolve() / "speed" / select_device().type / part
        if not (path := directory.with_suffix(".json")).exists():
            task = Task.create("abdomen", args.data, args.out)
            task.get_prior()
            remove_path(directory)
            directory.mkdir(parents=True)
            write_json(path, [row.format_cells() for row in PARTS[part](task, args.data.resolve(), directory)])
    for directory, (name, parts) in product(sorted(args.out.glob("speed/*/")), TABLE_PARTS.items()):
        paths = [directory / f"{part}.json" for part in parts]
        if all(path.exists() for path in paths):
            store_table(f"{name}-{directory.name}", COLUMNS, [row for path in paths for row in read_json(path)])


if __name__ == "__main__":
    main()
