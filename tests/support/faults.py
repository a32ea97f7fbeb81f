"""Studies of faulty_head.py, and what it leaves in its folder of marks."""

from pathlib import Path

HEAD = Path(__file__).with_name("faulty_head.py")


class Faults:
    def __init__(self, folder):
        self.marks = Path(folder, "marks")
        self.marks.mkdir()
        self.head = f"model={{arch: '{HEAD}:Faulty', marks: '{self.marks}'}}"

    def search(self, *faults):
        """Overrides for one trial of each fault, "none" first, with a checkpoint every ten steps."""
        space = f"search.space={{model.fault: [{', '.join(faults)}]}}"
        budget = [f"search.trials={len(faults)}", "search.prune=false", "search.refit=false"]
        return [self.head, space, *budget, "recovery.checkpoint_minutes=1e-9"]

    def calls(self, fault, mode="train"):
        """The rows, the process and its parent (a node's raylet) of each forward pass."""
        path = self.marks / f"{fault}.{mode}"
        return [tuple(map(int, line.split())) for line in path.read_text().splitlines()] if path.exists() else []

    def waiting(self):
        """The raylet of each trial that has reached its wait."""
        return {path.stem: int(text) for path in self.marks.glob("*.waiting") if (text := path.read_text())}

    def start_over(self, out):
        """From its checkpoint a stopped trial would pass its wait by."""
        for path in [*self.marks.glob("*.waiting"), *out.glob("checkpoints/*")]:
            path.unlink()

    def go(self, *faults):
        """Ends those trials' waits, or every one."""
        for name in faults or ["all"]:
            (self.marks / f"{name}.go").touch()


def by_fault(summary):
    return {line["params"]["model.fault"]: line for line in summary["history"]}
