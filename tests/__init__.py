import pytest

pytest.register_assert_rewrite(
    "tests.models.denoisers.contract",
    "tests.models.denoisers.never_worse",
    "tests.models.rig",
    "tests.support",
)
