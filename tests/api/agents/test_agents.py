"""Real agents, given only a URL, each finish a task of two tool calls, with the settings of docs/agents.md."""

import shutil
from pathlib import Path

import pytest

from tests.api.agents.programs import from_npm, from_pip, run
from tests.support.scripted import CONTEXT, KEY, Hunt

pytestmark = pytest.mark.slow
HERE = Path(__file__).parent
MODES = pytest.mark.parametrize("mode", ["whole", "stream"])
CODEX_CONFIG = """
model = "{model}"
model_provider = "kserve"
model_context_window = {context}
check_for_update_on_startup = false

[model_providers.kserve]
name = "kserve-llm"
base_url = "{url}/v1"
wire_api = "responses"
env_key = "KSERVE_LLM_API_KEY"

[analytics]
enabled = false

[feedback]
enabled = false

[features]
plugins = false
"""


@pytest.fixture
def hunt(scripted_server, tmp_path):
    return Hunt(scripted_server, tmp_path / "work")


@pytest.fixture
def home(tmp_path):
    (tmp_path / "home").mkdir()
    return tmp_path / "home"


def run_codex(hunt, home, model, task):
    folder = from_npm("codex", "@openai/codex@0.177.3")
    (hunt.folder / "AGENTS.md").write_text(hunt.instructions[:8000])
    (home / ".codex").mkdir()
    (home / ".codex/config.toml").write_text(CODEX_CONFIG.format(model=model, context=CONTEXT, url=hunt.server.url))
    command = [folder / "node_modules/.bin/codex", "exec", "--skip-git-repo-check"]
    # Its own sandbox needs privileges that containers often lack, and the script fixes every command.
    command += ["--sandbox", "danger-full-access", task]
    return run(command, hunt.folder, home, KSERVE_LLM_API_KEY=KEY)


def run_sdk(command, hunt, home, model, mode, **variables):
    task = hunt.task(("read_file", {"path": "start"}), ("read_file", {"path": "CLUE"}))
    variables |= {"OPENAI_BASE_URL": f"{hunt.server.url}/v1", "OPENAI_API_KEY": KEY}
    hunt.check(run([*command, model, task, mode], hunt.folder, home, **variables))


def test_codex(hunt, home):
    task = hunt.task(("exec_command", {"cmd": "cat start"}), ("exec_command", {"cmd": "cat CLUE"}))
    hunt.check(run_codex(hunt, home, "scripted", task))


def test_codex_with_its_custom_tool(hunt, home):
    patch = "*** Begin Patch\n*** Add File: CLUE.txt\n+found\n*** End Patch\n"
    task = hunt.task(("exec_command", {"cmd": "cat start"}), ("apply_patch", {"input": patch}))
    hunt.check(run_codex(hunt, home, "gpt-5.5", task), last_clue=hunt.clues[0])
    assert (hunt.folder / f"{hunt.clues[0]}.txt").read_text() == "found\n"


def test_codex_with_a_namespaced_tool(hunt, home):
    task = hunt.task(("exec_command", {"cmd": "cat start"}), ("goals__create_goal", {"objective": "Find CLUE"}))
    hunt.check(run_codex(hunt, home, "scripted", task), last_clue=hunt.clues[0])


@pytest.mark.parametrize(
    "limits",
    [
        {"CLAUDE_CODE_MAX_CONTEXT_TOKENS": str(CONTEXT)},
        {"CLAUDE_CODE_MAX_CONTEXT_TOKENS": "32768", "CLAUDE_CODE_MAX_OUTPUT_TOKENS": "4096"},
    ],
    ids=["64K", "32K"],
)
def test_claude_code(hunt, home, limits):
    folder = from_npm("claude-code", "@anthropic-ai/claude-code@2.1.358")
    task = hunt.task(*(("Read", {"file_path": str(hunt.folder / name)}) for name in ("start", "CLUE")))
    variables = {
        "ANTHROPIC_BASE_URL": hunt.server.url,
        "ANTHROPIC_API_KEY": KEY,
        "ANTHROPIC_MODEL": "scripted",
        "ANTHROPIC_DEFAULT_HAIKU_MODEL": "scripted",
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
    }
    command = ["node", folder / "node_modules/@anthropic-ai/claude-code/cli-wrapper.cjs", "--print", task]
    hunt.check(run(command, hunt.folder, home, **variables, **limits))


@MODES
def test_openai_agents(hunt, home, mode):
    command = [from_pip("openai-agents", "openai-agents==0.28.0"), HERE / "openai_agents_task.py"]
    run_sdk(command, hunt, home, "scripted", mode, OPENAI_AGENTS_DISABLE_TRACING="1")


@MODES
def test_pydantic_ai(hunt, home, mode):
    command = [from_pip("pydantic-ai", "pydantic-ai-slim[openai]==2.82.0"), HERE / "pydantic_ai_task.py"]
    run_sdk(command, hunt, home, "openai:scripted", mode)


@MODES
def test_vercel_ai_sdk(hunt, home, mode):
    folder = from_npm("vercel", "ai@6.0.347", "@ai-sdk/openai@3.0.141", "zod@4.6.7")
    script = shutil.copy(HERE / "vercel_task.mjs", folder)  # node looks for packages beside the script
    run_sdk(["node", script], hunt, home, "scripted", mode)
