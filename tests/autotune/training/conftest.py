"""These tests skip the same fixed costs as those of the commands."""

from tests.autotune.commands.conftest import _no_wait_for_the_disk, brief_profiles, proofs_in_process  # noqa: F401
