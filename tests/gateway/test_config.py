import re

import pytest

from thinkcap import BudgetError
from thinkcap.gateway.policy.config import Config

from support.cases import ENDLESS
from support.gateway import QUESTION, config_of, eventually, gateway, gateway_before, stand_in

FILE = """\
# Règles
version = 1
budget = 7
max_budget = 30
message = "voilà"

[efforts]
low = 9

[models."toy"]
max_budget = 20
message = ""

[models."toy".efforts]
minimal = 3
"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_format_1_as_editors_save_it(tmp_path, encoding):
    (path := tmp_path / "thinkcap.toml").write_text(FILE, encoding, newline="\r\n")
    config = Config(path, budget=8, max_budget=None)
    general, own = config.rules("other"), config.rules("toy:latest")
    assert (general.options["budget"], general.max_budget, general.options["message"]) == (8, 30, "voilà")
    assert (own.options["budget"], own.max_budget, own.options["message"]) == (8, 20, "")
    assert [own.budget_for(level) for level in ("minimal", "low", "medium")] == [3, 9, 4096]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("budgte = 5", "no option 'budgte'; did you mean 'budget'"),
        ("budget = -2", "budget must be a whole number"),
        ("budget = true", "budget must be a whole number"),
        ("[models.toy]\nversion = 1", "no option 'version'"),
        ("[efforts]\nhuge = 5", "'huge'"),
        ("version = 2", r"\$.version"),
        ("\nbudget 5", "line 2"),
        ("\nbudget = [\n", "line 2"),
        ("# budgte = 1\nbudget = 1\nbudgte = 5", "line 3: there is no option 'budgte'"),
        ("[models.a]\nbudget = 1\n[models.'b.1']\nwindow = 1\nbudget = -2", "line 5: budget must be"),
        ("[aliases.a]\nmodel = 'm'\n[aliases.b]\nbudget = 1", "line 3: .*missing required field `model`"),
        ("[aliases.a]\nmodel = 'm'\ntemprature = 1", "line 3: .*did you mean 'temperature'"),
        ("[aliases.a]\nmodel = 'm'\ntop_p = 2", r"line 3: .*\$.top_p"),
        ("[aliases.a]\nmodel = 'm'\nschema = '[1]'", "line 3: schema must be a JSON object"),
        ("[aliases.a]\nmodel = 'm'\nextra_body = {thinking_budget = 1}", "line 3: extra_body holds"),
        ("[aliases.a]\nmodel = 'm'\nchat_template_kwargs = {thinking_budget = 1}", "line 3: chat_template_kwargs"),
        ("[aliases.a]\nmodel = 'm'\nthinking = false\nbudget = 9", "line 3: thinking is false"),
        ("[keys]\nsearch = 'sesame'", "line 2: Expected `object`, got `str`$"),
        ("\n[keys.a]\nkey = ' '", "line 3: key is empty"),
        ("[keys.a]\nkey_env = 'THINKCAP_UNSET'", "line 2: key_env names THINKCAP_UNSET.*restart"),
        ("[[upstreams]]\nurl = 'a'\nslots = 1\n[[upstreams]]\nurl = 'b'\nslots = 0", "line 6: .*slots"),
    ],
)
def test_a_bad_file_is_refused_with_the_cause(tmp_path, text, cause):
    (path := tmp_path / "thinkcap.toml").write_text(text)
    with pytest.raises(BudgetError, match=f"thinkcap.toml.*{cause}"):
        Config(path)


def test_default_maximum_and_efforts_in_force(tmp_path):
    (path := tmp_path / "thinkcap.toml").write_text(FILE)
    with gateway_before("vllm", config=Config(path)) as running:
        running.upstream.say(ENDLESS)
        asks = [
            {},
            {"thinking_budget": 12},
            {"thinking_budget": 99},
            {"thinking_budget": -1},
            {"reasoning_effort": "low"},
        ]
        reports = [running.chat(**fields).thinkcap for fields in asks]
    assert [(each["requested_budget"], each["reasoning_tokens"]) for each in reports] == [
        (7, 7),
        (12, 12),
        (99, 20),
        (-1, 20),
        (9, 9),
    ]


@pytest.mark.parametrize(
    ("flag", "top", "own", "of_alias", "lowest"),
    [
        (16, 30, 500, 40, 16),
        (30, 16, 500, 40, 16),
        (500, 30, 16, 40, 16),
        (None, -1, 500, 16, 16),
        (-1, 0, -1, -1, 0),
        (-1, -1, -1, -1, None),
    ],
)
def test_the_lowest_ceiling_holds(tmp_path, flag, top, own, of_alias, lowest):
    tables = f"[models.toy]\nmax_budget = {own}\nbudget = 1\n[models.alias]\nmax_budget = {of_alias}\nbudget = 2"
    (path := tmp_path / "thinkcap.toml").write_text(f"max_budget = {top}\n{tables}")
    config = Config(path, max_budget=flag)
    rules = config.rules("toy", "alias")
    assert (rules.max_budget, rules.options["budget"], config.has_ceiling) == (lowest, 1, lowest is not None)


def test_a_table_that_matches_no_model_is_logged_with_the_nearest_name(tmp_path, caplog):
    (path := tmp_path / "thinkcap.toml").write_text('[models."TOY:latest"]\n[models.spare]\n[models.tyo]')
    with gateway_before("llamacpp", prepare=lambda server: server.card.update(aliases=["spare"]), config=Config(path)):
        eventually(lambda: caplog.messages)
    assert caplog.messages == [
        'the table [models."tyo"] matches no model that is served now; the nearest name is "toy"'
    ]


@pytest.mark.parametrize(
    ("text", "flag", "names"),
    [
        ("", None, {"reasoning", "reasoning_content"}),
        ("reasoning_field = 'reasoning'", None, {"reasoning"}),
        ("reasoning_field = 'reasoning'", "reasoning_content", {"reasoning_content"}),
    ],
)
def test_the_operator_names_the_thoughts_field(text, flag, names):
    bodies = {
        "/chat/completions": {"messages": QUESTION},
        "/completions": {"prompt": "<|im_start|>assistant\n<think>\n"},
    }
    with gateway_before("vllm", config=config_of(text), reasoning_field=flag) as running:
        running.upstream.say(ENDLESS)
        for stream in (False, True):
            for route, body in bodies.items():
                reply = running.send(route, body | {"stream": stream, "thinking_budget": 3})
                assert set(re.findall(r'"(reasoning|reasoning_content)":', reply.text)) == names


def test_the_operator_gives_a_servers_context():
    with (
        stand_in("vllm") as upstream,
        gateway(config_of(f"[[upstreams]]\nurl = '{upstream.url}'\ncontext = 200")) as running,
    ):
        upstream.say(ENDLESS)
        running.chat(thinking_budget=3)
    last = upstream.calls[-1][1]
    assert len(last["prompt"]) + last["max_tokens"] == 200
