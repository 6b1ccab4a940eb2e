"""Follow the settings file while the gateway runs."""

import asyncio
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from gateway.config.live import LiveSettings, differing
from gateway.config.settings import RELOADED, Settings, SettingsError
from gateway.config.sources import FileVersion, layered_settings, parse_file, read_file
from gateway.config.truncation import END_MARK, lost_limit

log = logging.getLogger(__name__)

POLL_S = 0.5


class Reloader:
    """Reads the settings for the start, which raises `SettingsError`, and then each change to their file."""

    def __init__(self, flags: Mapping[str, Any], path: Path | None) -> None:
        self._flags, self._path = flags, path
        self._first = read_file(path) if path else None
        # Those of the last file that was taken.
        self._values = (parse_file(self._first) if self._first else None) or {}
        self.at_start = layered_settings(flags, self._values, needs_replicas=True)
        self._is_asked = False
        self.is_refused = False
        self.awaiting_restart: list[str] = []

    def ask(self) -> None:
        """Read the file again even if it has not changed. A signal handler may call this."""
        self._is_asked = True

    async def follow(self, live: LiveSettings) -> None:
        # A pipe can be read only once.
        if self._first and self._first.is_regular:
            await self._follow_file(live, self._first)
        while True:
            await asyncio.sleep(POLL_S)
            if self._is_asked:
                log.warning("there is no settings file to read again; name one with --config")
            self._is_asked = False

    async def _follow_file(self, live: LiveSettings, first: FileVersion) -> None:
        seen: FileVersion | str = first
        judged, identity, was_renamed = seen, first.identity, False
        while True:
            await asyncio.sleep(POLL_S)
            is_asked = self._is_asked
            earlier, seen = seen, await asyncio.to_thread(_look, first.path)
            # The file may be in the middle of being written, so a change counts once it is seen twice.
            if seen == earlier:
                if is_asked or seen != judged:
                    judged, self._is_asked = seen, False
                    await self._reload(live, seen, was_renamed)
            elif isinstance(seen, FileVersion):
                was_renamed = seen.identity != identity and isinstance(judged, FileVersion)
                identity = seen.identity

    async def _reload(self, live: LiveSettings, seen: FileVersion | str, was_renamed: bool) -> None:
        try:
            if isinstance(seen, str):
                raise SettingsError(seen)
            values, wanted = await asyncio.to_thread(self._settings_in, seen, was_renamed)
            applied = live.replace(wanted)
        except SettingsError as error:
            self.is_refused = True
            cause = "; ".join(line.strip() for line in str(error).splitlines() if line.strip())
            log.error("%s is refused, and the settings in force stay: %s", self._path, cause)
            return
        self._values, self.is_refused = values, False
        self.awaiting_restart = [name for name in differing(self.at_start, wanted) if name not in RELOADED]
        if applied:
            log.info("reloaded %s, which changes %s", self._path, _listed(applied))
        if self.awaiting_restart:
            log.warning("only a restart applies the new %s in %s", _listed(self.awaiting_restart), self._path)
        elif not applied:
            log.info("reloaded %s, which changes nothing in force", self._path)

    def _settings_in(self, version: FileVersion, was_renamed: bool) -> tuple[dict[str, Any], Settings]:
        parsed = parse_file(version)
        if parsed is None and self._values:
            raise SettingsError("it is empty. To set nothing, write {}")
        values = parsed or {}
        # A file that was renamed into place, as a ConfigMap's is, was whole by then.
        if not was_renamed and (lost := lost_limit(self._values, values, version.text)):
            raise SettingsError(
                f"it may be half written, since it has lost its end, and with it {lost}. "
                f"If that is meant, add the last line `{END_MARK}`"
            )
        return values, layered_settings(self._flags, values, needs_replicas=False)


def _look(path: Path) -> FileVersion | str:
    """The file, or why it cannot be read."""
    try:
        return read_file(path)
    except SettingsError as error:
        return str(error)


def _listed(names: list[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)
