from tools.generate_stubs import stubs


def test_stubs_list_every_declared_operator():
    for path, text in stubs().items():
        assert path.read_text() == text, "run python tools/generate_stubs.py"
