from tests.test_namespaces import public_names
from tools.generate_reference import PAGE, reference


def test_the_reference_is_up_to_date():
    assert PAGE.read_text(encoding="utf-8") == reference(), "run python tools/generate_reference.py"


def test_the_reference_has_every_public_name():
    text = reference()
    assert [path for path, _ in public_names() if f"`{path.rpartition('.')[2]}`" not in text] == []
