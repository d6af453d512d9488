"""Where a program keeps things, and what sort of callable it compiles. See `templates`."""

from typing import NamedTuple


class Root(NamedTuple):
    """How the function comes by the variable `$name`. Each field adds to a part of the program."""

    weight: float
    inside: str = "$name"
    outside: str = "$name"
    declaration: str = ""
    parameter: str = ""
    argument: str = ""
    keyword_parameter: str = ""
    keyword_argument: str = ""
    cell: str = ""
    attachment: str = ""


ROOTS = (
    Root(3, declaration="global $name"),
    Root(3, parameter="$name", argument="$name"),
    Root(1, keyword_parameter="$name", keyword_argument="$name=$name"),
    Root(1, outside="body.__kwdefaults__['$name']", keyword_parameter="$name=$name"),
    Root(
        2, outside="cell(body, '$name').cell_contents", declaration="nonlocal $name", cell="$name"
    ),
    Root(1.5, "$self.$name", "$owner.$name", attachment="$owner.$name = $name"),
)


class Holder(NamedTuple):
    """Something that is made around a `$value`. What has no `write` is replaced whole."""

    weight: float
    make: str
    read: str = "$of.a"
    write: str = ""


SET = "`$of.a = $value|setattr($of, 'a', $value)`"
SET_IN_DICT = f"3* {SET}\nvars($of)['a'] = $value\n$of.__dict__ = {{'a': $value}}"
SET_ITEM = "`$of['a'] = $value|$of.update(a=$value)`"
OVERRIDE = "type($of).a = property(constant($value))"

HOLDERS = (
    Holder(3, "Plain($value)", write=SET_IN_DICT),
    Holder(0.5, "Plain($value)", "`getattr($of, 'a')|getattr($of, 'a', 1)|vars($of)['a']`", SET),
    Holder(0.2, "Plain($value)", "operator.attrgetter('a')($of)", SET),
    Holder(1, "Plain($value)", "`$of.get()|Plain.get($of)`", f"{SET}\n$of.get = constant($value)"),
    Holder(1, "Derived($value)", "$of.get()", SET),
    Holder(1, "Slotted($value)", write=SET),
    Holder(1, "Record($value)", write=SET),
    Holder(0.5, "Frozen($value)", write="object.__setattr__($of, 'a', $value)"),
    Holder(1, "Pair($value, 1)", "`$of.a|$of[0]`"),
    Holder(2, "SimpleNamespace(a=$value)", write=SET),
    Holder(1, "Managed($value)", write=f"{SET}\n$of.kept = $value"),
    Holder(0.5, "Described($value)", write=f"{SET}\n$of.kept = $value"),
    Holder(0.3, "Cached($value)", write=SET),
    Holder(1, "class_with($value)", write=SET),
    Holder(1, "class_with($value)()", write=f"{SET}\ntype($of).a = $value\n{OVERRIDE}"),
    Holder(1, "subclass(class_with($value))()", write="type($of)`|.__base__`.a = $value"),
    Holder(0.3, "class_with($value)()", write="$of.__class__ = class_with($value)"),
    Holder(0.4, "Fallback(a=$value)", write="$of.table['a'] = $value"),
    Holder(0.4, "Intercepting(a=$value)", write="$of.table['a'] = $value"),
    Holder(0.4, "AttributeDict(a=$value)", write=SET_ITEM),
    Holder(0.5, "Indexed($value)", "`$of[0]|$of()`", SET),
    Holder(
        0.3, "enum.Enum('Choice', {'A': Plain($value)}).A", "$of.value.a", "$of.value.a = $value"
    ),
    Holder(1, "having(nn.Module(), $value)", write=SET),
    Holder(0.5, "having(torch.ones(1), $value)", write=SET),
    Holder(0.5, "having(ModuleType('settings'), $value)", write=SET),
    Holder(1, "having(`lambda: 0|torch.no_grad()(lambda: 0)|partial(max, 1)`, $value)", write=SET),
    Holder(2, "[$value]", "$of[`0|-1`]", "`$of[0] = $value|$of[:] = [$value]`"),
    Holder(1, "($value, 1)", "`$of[0]|next(iter($of))`"),
    Holder(2, "`dict|dict|OrderedDict`(a=$value)", "`$of['a']|$of.get('a')`", SET_ITEM),
    Holder(0.5, "{(1, 2): $value}", "$of[1, 2]", "$of[1, 2] = $value"),
    Holder(0.5, "defaultdict(int, a=$value)", "$of['a']", SET_ITEM),
    Holder(0.3, "deque([$value], 1)", "$of[0]", "$of.append($value)"),
    Holder(1, "constant($value)", "$of()", "$of.__closure__[0].cell_contents = $value"),
    Holder(1, "(lambda a=$value: a)", "$of()", "$of.__defaults__ = ($value,)"),
    Holder(
        0.5, "decorated(lambda a=$value: a)", "$of()", "$of.__wrapped__.__defaults__ = ($value,)"
    ),
    Holder(1, "partial(identity, a=$value)", "$of()", "$of.keywords['a'] = $value"),
    Holder(0.5, "partial(identity, $value)", "$of()"),
    Holder(0.5, "Plain($value).get", "$of()", "$of.__self__.a = $value"),
    Holder(0.5, "Plain($value)", "next($of.generate())", SET),
)


class Frame(NamedTuple):
    """How the function `body` becomes `f`, the callable that the script calls."""

    weight: float
    make: str
    is_method: bool = False
    changes: str = ""


FRAMES = (
    Frame(8, "f = compile(body)"),
    Frame(1, "f = compile(`decorated|partial|torch.enable_grad()`(body))"),
    Frame(0.3, "f = compile(decorated(compile(body)))"),
    Frame(1, "owner = class_of(object, run=body)(); f = compile(owner.run)", True),
    Frame(1, "owner = class_of(object, run=compile(body))(); f = owner.run", True),
    Frame(1, "owner = class_of(object, __call__=body)(); f = compile(owner)", True),
    Frame(
        2,
        "owner = class_of(nn.Module, forward=body)(); f = compile(owner)",
        True,
        """
        `f|owner`.train(`False|True`)
        with `f|owner`.register_forward_hook(lambda module, args, out: [module.training]): $then
        with `f|owner`.register_forward_pre_hook(lambda module, args: (-args[0], *args[1:])): $then
        """,
    ),
)

RESULTS = """
    6* out
    tuple(out)
    dict(enumerate(out))
    `Pair(out, x)|(out, out)|(x, out)`
    `Record|Plain|Slotted|Frozen|Output|subclass(list)|deque`(out)
    0.5* `SimpleNamespace(a=out)|OrderedDict(a=out)|defaultdict(list, a=out)|AttributeDict(a=out)`
"""

# What the caller does with a result that requires grad.
AFTERWARDS = """
    6* pass
    3* differentiate(result)
    `differentiate_hooked|differentiate_twice|differentiate_partly|use_up`(result)
    overwrite(result)
"""
