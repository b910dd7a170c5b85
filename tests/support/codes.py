"""Find the codes that some source can raise, by following each Problem's first argument back."""

import ast
from collections import defaultdict

_POSITION_OF_CODE = {"Problem": 0, "ImexdError": 0, "ApiError": 1}
_PARENT = "super().__init__"
_READERS = "text", "one_line"  # they take a code out of what was stored or received


def raised_in(sources):
    modules = [_Module(source) for source in sources]
    public = defaultdict(list)
    for module in modules:
        module.public = public
        for name, values in module.values.items():
            if name.isupper() and not name.startswith("_"):
                public[name] += [(module, value) for value in values]
    return {
        code
        for module in modules
        for name, position in _POSITION_OF_CODE.items()
        for argument in module.arguments(name, position, "code")
        for code in module.codes(argument)
    }


class _Module:
    """Names are told apart by module, not by function. That is enough for the few that matter."""

    def __init__(self, source):
        nodes = list(ast.walk(ast.parse(source)))
        self.calls = [node for node in nodes if isinstance(node, ast.Call)]
        self.values = defaultdict(list)  # name -> all that is assigned or passed to it
        for node in nodes:
            match node:
                case ast.Assign([ast.Tuple(targets)], ast.Tuple(values)):
                    for target, value in zip(targets, values, strict=False):
                        self.values[ast.unparse(target)].append(value)
                case ast.Assign([ast.Tuple([target, *_]) | target], value):
                    self.values[ast.unparse(target)].append(value)
                case ast.ClassDef(bases=[ast.Name("ImexdError")]):
                    for call in ast.walk(node):
                        if isinstance(call, ast.Call) and ast.unparse(call.func) == _PARENT:
                            call.func = ast.Name("ImexdError")
                case ast.FunctionDef("__init__"):
                    self.values["code"] += []  # it is found where the class is called
                case ast.FunctionDef(name, ast.arguments(args=parameters)):
                    names = [each.arg for each in parameters if each.arg != "self"]
                    for position, parameter in enumerate(names):
                        self.values[parameter] += self.arguments(name, position, parameter)

    def arguments(self, function, position, keyword):
        found = []
        for call in self.calls:
            if function == getattr(call.func, "id", getattr(call.func, "attr", None)):
                found += call.args[position : position + 1]
                found += [each.value for each in call.keywords if each.arg == keyword]
        return found

    def codes(self, node):
        match node:
            case ast.Constant(str(code)):
                return {code}
            case ast.Attribute(attr="code") | ast.Subscript(slice=ast.Constant("code")):
                return set()  # a copy of another problem's
            case ast.Call(ast.Name(function)) if function in _READERS:
                return set()
            case ast.Name(name) | ast.Attribute(attr=name) if name in self.public:
                return set().union(*(module.codes(value) for module, value in self.public[name]))
            case ast.Name(name) if name in self.values:
                parts = self.values[name]
            case ast.IfExp(_, one, other) | ast.BinOp(one, _, other):
                parts = [one, other]
            case ast.Call(ast.Attribute(table, "get"), [_, *default]):
                parts = [table, *default]
            case ast.Dict(values=values):
                parts = values
            case ast.Subscript(part) | ast.Tuple([part, *_]):  # a table; its rows begin with a code
                parts = [part]
            case _:
                raise AssertionError(f"cannot tell which codes `{ast.unparse(node)}` stands for")
        return set().union(*map(self.codes, parts))
