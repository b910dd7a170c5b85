import pytest

from imexd.nvidia.imex import version


@pytest.mark.parametrize(
    ("imex", "driver", "judged_by"),
    [
        ("2.0.0", "620.12.01", "620.12.01"),
        ("2.0.0", "", "620"),
        ("570.148.08", "620.12.01", "570.148.08"),
        ("", "620.12.01", ""),
    ],
)
def test_abilities_follow_the_driver_only_for_a_package_number(imex, driver, judged_by):
    assert version.effective(imex, driver) == judged_by


def test_a_package_number_is_not_taken_for_an_ancient_imex():
    stated = version.stated_in("IMEX version is: 2.0.0.rel49")

    assert (stated, version.takes_names(stated), version.takes_signal(stated)) == (
        "2.0.0",
        True,
        True,
    )
    assert (version.takes_names("570.148.08"), version.takes_signal("570.172.08")) == (False, False)


@pytest.mark.parametrize(
    ("one", "other", "same", "refines"),
    [
        ("620.12.01", "2.0", True, False),
        ("2.0.0", "620.12", True, False),
        ("2.0.0", "2.0", True, True),
        ("2.1.0", "2.0", False, False),
        ("2.0.0", "NO_GPU", True, True),
        ("570.172.08", "570.172", True, True),
        ("620.12.01", "595.45.04", False, False),
    ],
)
def test_only_numbers_of_one_kind_are_compared(one, other, same, refines):
    assert (version.same(one, other), version.same(other, one)) == (same, same)
    assert version.refines(one, other) == refines
