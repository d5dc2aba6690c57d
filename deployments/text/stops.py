"""Finds stop strings in text that arrives in pieces."""


def unfinished(text: str, marker: str) -> int:
    """Where the longest suffix of `text` that is a proper prefix of `marker` starts; `len(text)` if there is none."""
    start = text.find(marker[0], max(0, len(text) - len(marker) + 1))
    while start != -1 and not marker.startswith(text[start:]):
        start = text.find(marker[0], start + 1)
    return len(text) if start == -1 else start


class StopFilter:
    """Passes text on up to the first stop string, holding back whatever may be the start of one."""

    def __init__(self, stops: tuple[str, ...]) -> None:
        self.stops = stops
        self._held = ""
        self.found: str | None = None

    def push(self, text: str) -> str:
        if self.found:
            return ""
        if not (self.stops and text):
            return text
        text = self._held + text
        if found := [(start, stop) for stop in self.stops if (start := text.find(stop)) != -1]:
            start, self.found = min(found)
            self._held = ""
            return text[:start]
        cut = min(unfinished(text, stop) for stop in self.stops)
        self._held = text[cut:]
        return text[:cut]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held
