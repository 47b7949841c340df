"""The page in a real Chromium, from outside `gpuallot demo --ui`. The tests share one story."""

import json
import re
import shlex
import socket
import subprocess

import pytest
import yaml
from playwright.sync_api import expect

from browsing import MISSING, NARROW, WIDE, chromium, find_chromium
from builders import gpu_node, pod, share
from harness import PATIENCE, eventually, sandbox
from manual import ROOT, run_by

VIEWS = ("overview", "cards", "pods", "teams", "waiting", "waste")
HOSTILE = "<img src=x onerror=alert(1)></script>&lt\"'"
SPARE_NODES = 60
# In one call, so that no refresh comes between two widths.
FILL = """(bar) => {
    const width = (box) => box.getBoundingClientRect().width;
    const shares = [...bar.querySelectorAll(".share")];
    return shares.reduce((sum, each) => sum + width(each), 0) / width(bar);
}"""
TENANT = """
kubectl -n speech create serviceaccount ada
kubectl -n speech create rolebinding ada --clusterrole view --serviceaccount speech:ada
export token=$(kubectl -n speech create token ada) KUBECONFIG=$CLUSTER/ada.kubeconfig
cp $CLUSTER/kubeconfig $KUBECONFIG
kubectl config set-credentials ada --token $token
kubectl config set-context --current --user ada --namespace speech
"""

expect.set_options(timeout=1000 * PATIENCE)


@pytest.fixture(scope="module")
def browser(unavailable):
    if not find_chromium():
        unavailable(MISSING)
    with chromium() as running:
        yield running


@pytest.fixture(scope="module")
def port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


@pytest.fixture(scope="module")
def cluster(root, browser, port, tmp_path_factory):
    _, flag = run_by(__file__, "docs/ui.md").split("gpuallot demo ")
    node = yaml.safe_load((ROOT / "examples/ui/node.yaml").read_text())
    options = (flag.split()[0], "--port", str(port))
    with sandbox(tmp_path_factory.mktemp("ui"), *options, node=node) as running:
        yield running


@pytest.fixture(scope="module")
def scene(cluster):
    cluster.python("from gpuallot.sandbox.scene import start_scene; start_scene()")
    return cluster


@pytest.fixture
def visit(browser, cluster, port):
    """Opens the page, and fails the test for a script's error, a dialog or a request elsewhere."""
    faults, pages = [], []

    def visit(fragment="", *, port=port, **options):
        origin = f"http://127.0.0.1:{port}/"
        page = browser.new_page(**{"viewport": WIDE} | options)
        pages.append(page)
        page.on("pageerror", lambda error: faults.append(error.stack))
        page.on("dialog", lambda dialog: faults.append(dialog.message))
        page.on("console", lambda line: "Security" in line.text and faults.append(line.text))
        page.on("request", lambda sent: sent.url.startswith(origin) or faults.append(sent.url))
        page.goto(f"{origin}#{fragment}")
        return page

    yield visit
    for page in pages:
        page.close()
    assert faults == []


def panel(page, name):
    return page.get_by_role("region", name=name, exact=True)


def card(page, index):
    return page.get_by_role("link", name=f"node1, card {index},")


def refreshed(page):
    """Returns once new figures have been asked for and drawn."""
    with page.expect_response(re.compile("api/overview")) as answer:
        pass
    answer.value.finished()
    page.evaluate("new Promise((done) => requestAnimationFrame(() => setTimeout(done)))")


def each_view_fits(page):
    for number, view in enumerate(VIEWS, 1):
        page.keyboard.press(str(number))
        expect(page.locator(f"main[data-view={view}] .panel").first).to_be_visible()
        assert page.evaluate("document.documentElement.scrollWidth <= innerWidth"), view
        assert not re.search(r"undefined|NaN|\bnull\b|\[object", page.inner_text("body")), view


def test_an_empty_cluster_says_what_would_fill_it(visit):
    page = visit()
    expect(panel(page, "Summary")).to_contain_text("8 free")
    expect(page.get_by_role("link", name=re.compile(r"node1, card \d, .*: free"))).to_have_count(8)
    expect(panel(page, "Waiting")).to_contain_text("Nothing is waiting")
    expect(panel(page, "Largest waste")).to_contain_text("No waste found")
    expect(panel(page, "Use over time")).to_contain_text("No use in this period")
    each_view_fits(page)
    page.set_viewport_size(NARROW)
    each_view_fits(page)


def test_it_draws_what_the_commands_say(visit, scene):
    page = visit()
    expect(card(page, 7)).to_contain_text("double-bit ECC error")
    expect(panel(page, "Teams")).to_contain_text(
        re.compile(r"speech.*0\.32 borrowed.*1\.82 of 1\.5")
    )

    def same_reason():
        told = json.loads(scene.sh("gpuallot explain -n research gang/finetune -o json"))
        return told["gangs"][0]["reason"].lower() in panel(page, "Waiting").inner_text().lower()

    expect(panel(page, "Waiting")).to_contain_text("gang of 3 pods")
    eventually(same_reason)

    def same_shares():
        for row in json.loads(scene.sh("gpuallot top -o json"))["cards"]:
            drawn = card(page, row["index"]).locator(".bar[data-resource=memoryMiB]").evaluate(FILL)
            granted = row["memoryMiB"]["granted"] / row["memoryMiB"]["total"]
            assert drawn == pytest.approx(granted, abs=0.03)
        return True

    eventually(same_shares)


def test_an_outline_has_the_map_and_never_says_that_nobody_waits(visit, scene):
    """Only a large cluster's new server sends one for long enough, so the rest is held back."""

    def hold_back(route):
        update = route.fetch().json()
        if update["overview"]:
            update["overview"] |= {"waiting": None, "waste": None}
        route.fulfill(json=update | {"revision": "outline"})

    page = visit()
    page.route("**/api/overview?*", hold_back)
    for name in ("Waiting", "Largest waste", "Summary"):
        expect(panel(page, name)).to_contain_text("Working it out")
    expect(card(page, 7)).to_be_visible()
    assert not re.search("Nobody waits|Nothing is waiting|No waste", page.inner_text("body"))
    each_view_fits(page)
    page.keyboard.press("1")
    page.unroute_all(behavior="wait")
    expect(panel(page, "Waiting")).to_contain_text("gang of 3 pods")


def test_the_keyboard_reaches_a_card_and_a_refresh_keeps_the_place(visit, scene):
    page = visit("view=cards")
    page.get_by_role("button", name="dense").focus()
    for key in ("Tab", "ArrowRight", "ArrowRight", "ArrowDown"):
        page.keyboard.press(key)
    expect(card(page, 5)).to_be_focused()
    page.keyboard.press("Enter")
    expect(page.get_by_role("complementary", name="Node node1")).to_be_focused()
    page.locator(".drawer").evaluate("(drawer) => (drawer.scrollTop = 200)")
    refreshed(page)
    assert page.locator(".drawer").evaluate("(drawer) => drawer.scrollTop") == 200
    page.keyboard.press("Escape")
    expect(card(page, 5)).to_be_focused()


def test_a_link_has_the_search_the_filters_and_the_selection(visit, scene):
    page = visit("view=pods")
    page.get_by_label("Namespace", exact=True).select_option("speech")
    page.get_by_role("heading", name="Pods").click()
    page.keyboard.press("/")
    page.keyboard.type("VOICES")
    expect(page.locator("tbody tr")).to_have_count(2)
    page.get_by_role("link", name="voices").first.click()
    other = visit(page.url.partition("#")[2], color_scheme="dark")
    expect(other.get_by_role("searchbox")).to_have_value("VOICES")
    expect(other.locator("tbody tr")).to_have_count(2)
    expect(other.get_by_role("complementary")).to_contain_text("speech/voices-")
    expect(other.locator(".drawer")).to_have_css("background-color", "rgb(22, 26, 33)")
    other.keyboard.press("t")
    expect(other.locator(".drawer")).to_have_css("background-color", "rgb(255, 255, 255)")


def test_a_tenant_sees_their_own_and_is_told_what_is_missing(visit, scene):
    scene.sh(TENANT)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        ui = f"gpuallot ui --kubeconfig $CLUSTER/ada.kubeconfig --socket-fd {listener.fileno()}"
        command = scene.enter("sh", "-c", f"{ui} & read -r line; kill $!")
        pipes = {"stdin": subprocess.PIPE, "pass_fds": [listener.fileno()]}
        with subprocess.Popen(command, env=scene.env, **pipes):
            page = visit(port=listener.getsockname()[1])
            expect(page.get_by_role("status")).to_contain_text("you may not list GPUNodes")
            expect(panel(page, "Pods").locator("tbody tr")).to_have_count(4)
            expect(panel(page, "Pods")).to_contain_text(re.compile("GiB of 48 GiB"))
            expect(panel(page, "Use over time").locator(".legend")).to_contain_text("speech")
            for path in ("overview", "history"):
                sent = page.request.get(f"{page.url.partition('#')[0]}api/{path}").text()
                assert not re.search(r"\bvision|research|detector", sent)
            each_view_fits(page)
            page.close()


@pytest.mark.long
def test_use_over_time_and_waste_fill_in(visit, scene):
    page = visit()
    expect(panel(page, "Use over time").locator(".legend")).to_contain_text("vision")
    expect(panel(page, "Largest waste")).to_contain_text(re.compile("transcriber.*memory: "))
    expect(panel(page, "Map")).to_contain_text(re.compile("notebook-0idle"))


def test_users_text_stays_text_on_a_narrow_screen_too(visit, scene):
    scene.sh(shlex.join(["gpuallot", "cordon", "node1", "0", "--reason", HOSTILE + "x" * 150]))
    scene.create(pod("n" * 253, share(1024), annotations={"gpuallot.io/models": HOSTILE}))
    page = visit(f"view=waiting&node=node1&sort={HOSTILE}&state=constructor", viewport=NARROW)
    expect(page.get_by_role("complementary")).to_contain_text(HOSTILE)
    expect(panel(page, "Waiting")).to_contain_text("<img src=x onerror", ignore_case=True)
    expect(page.locator("main img, aside img")).to_have_count(0)
    page.keyboard.press("Escape")
    each_view_fits(page)


@pytest.mark.long
def test_a_long_map_draws_what_is_in_view_and_stays_where_it_is(visit, scene):
    page = visit("view=cards")
    for n in range(SPARE_NODES):
        node = gpu_node(*[16384] * 8) | {"metadata": {"name": f"spare-{n:02}"}}
        for index, each in enumerate(node["spec"]["cards"]):
            each["uuid"] = f"GPU-{n}-{index}"
        scene.create(node)
    expect(panel(page, "Map")).to_contain_text("488 cards")
    last = page.get_by_role("link", name=f"spare-{SPARE_NODES - 1}", exact=True)
    expect(last).to_have_count(0)
    page.locator(".scroller").evaluate("(box) => (box.scrollTop = box.scrollHeight)")
    last.focus()
    refreshed(page)
    expect(last).to_be_focused()
    expect(last).to_be_in_viewport()
    page.get_by_role("button", name="dense").click()
    expect(page.locator(".block i")).to_have_count(488)


def test_a_lost_api_server_is_said_and_the_page_recovers(visit, scene):
    page = visit("view=pods")
    expect(page.get_by_role("link", name="notebook-0")).to_be_visible()
    scene.stop("apiserver")
    expect(page.get_by_role("alert")).to_contain_text("Can't read the API server")
    expect(page.locator(".notice")).to_contain_text(re.compile(r"What you see is \d+s old"))
    expect(page.get_by_role("link", name="notebook-0")).to_be_visible()
    scene.start("apiserver")
    eventually(lambda: scene.create(pod("afterwards", share(1024))))
    expect(page.get_by_role("link", name="afterwards")).to_be_visible()
    expect(page.get_by_role("alert")).to_have_count(0)
