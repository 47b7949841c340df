"""Print each figure beside its target, and remember whether any was missed."""


class Targets:
    def __init__(self):
        self.missed = False

    def check(self, name, figure, *, least=None, most=None):
        met = figure <= most if least is None else figure >= least
        target = f"at most {most}" if least is None else f"at least {least}"
        print(f"{name}: {figure:.2f} ({target}){'' if met else ' MISSED'}", flush=True)
        self.missed |= not met
