from trunkline.frontend import constraints
from trunkline.records import Namespace

ANN, BOB = Namespace("ann"), Namespace("bob")


def test_a_grammar_is_tried_again_for_another_namespace_after_a_flush_or_if_it_failed(monkeypatch):
    tried, checker = [], constraints.Constraints(None, None, frozenset())
    monkeypatch.setattr(constraints, "find_problem", lambda grammar: tried.append(grammar) or grammar[4:])

    def is_tried(grammar, namespace):
        tried.clear()
        assert checker._find_problem(grammar, namespace) == grammar[4:]
        return bool(tried)

    spaces = [ANN, ANN, BOB, ANN._replace(salt="pepper"), None, None]
    assert [is_tried("good", namespace) for namespace in spaces] == [True, False, True, True, True, True]
    checker.valid_grammars.forget("ann")
    assert [is_tried("good", ANN), is_tried("good", BOB)] == [True, False]
    assert [is_tried("too complex", ANN) for _ in range(2)] == [True, True]
