import pytest

pytest.register_assert_rewrite(
    "tests.models.contract", "tests.models.never_worse", "tests.models.rig", "tests.support"
)
