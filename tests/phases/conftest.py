import pytest


@pytest.fixture(scope="session")
def sums(text):
    """A second source, beside the first."""
    (file := text.parent / "sums.txt").write_text(
        "".join(f"{a} plus {a * 7 % 31} is {a + a * 7 % 31}.\n" for a in range(400))
    )
    return file
