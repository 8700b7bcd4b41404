"""The region view and its pictures. Tests parse the rendered SVG and compare it with the copies' results."""

from xml.etree import ElementTree

import numpy as np
import pytest

import workbench as wb
from tests.support.workloads.movement_chains import CHAINS, build_chain
from workbench.draw.regions.viewport import MAX_GRID_LINES, BufferLocation
from workbench.regions import Region, apply, fuse
from workbench.regions.presets import MNN_CASES, PRESETS
from workbench.widgets import RegionView, explore

SVG = "{http://www.w3.org/2000/svg}"
SLICE_PRESET = "MNN 6: a slice from the middle of a plane"
INCORRECT_ANSWER = "size: 6, 3; src: 14, 1, 4; dst: 0, 3, 1"


def find_svg_elements(view, attribute):
    """Map each buffer location to the SVG element whose `attribute` names it."""
    svg_elements = ElementTree.fromstring(view.player.reel["svg"]).findall(f".//*[@{attribute}]")
    return {
        BufferLocation(*map(int, element.get(attribute).removeprefix("cell:").split("_"))): element
        for element in svg_elements
    }


def compute_buffers(view):
    """Run the chain on a source of `arange` values and return every buffer, with -1 in unwritten elements."""
    buffers = [np.arange(view.viewport.sizes[0])]
    for copy, size in zip(view.fusion.chain, view.viewport.sizes[1:]):
        buffers.append(apply(copy, buffers[-1], np.full(size, -1)))
    return buffers


def click_button(view, text):
    controls = (control for child in view.children for control in getattr(child, "children", ()))
    next(control for control in controls if getattr(control, "description", "") == text).click()


def assert_animation_matches_copies(view):
    buffers, slots, elements = (
        compute_buffers(view),
        find_svg_elements(view, "data-key"),
        find_svg_elements(view, "data-element"),
    )
    locations_by_position = {
        (float(slot.get("x")), float(slot.get("y"))): location for location, slot in slots.items()
    }
    assert len(locations_by_position) == len(slots)
    for location, slot in slots.items():
        is_empty = buffers[location.level][location.offset] < 0
        assert is_empty == (slot.get("data-kind") in ("unwritten", "clipped"))
        if location.level == view.viewport.last_level:
            assert is_empty or location in elements
    for location, element in elements.items():
        source_offset = buffers[location.level][location.offset]
        assert element.findtext(f"{SVG}text") == elements[BufferLocation(0, source_offset)].findtext(
            f"{SVG}text"
        )
        if location.level:
            values = element.find(f"{SVG}animateTransform").get("values").split(";")
            waypoints = [locations_by_position[tuple(map(float, value.split()))] for value in values]
            assert waypoints[0].level == location.level - 1 and waypoints[-1] == location
            assert all(buffers[waypoint.level][waypoint.offset] == source_offset for waypoint in waypoints)
            assert (
                location.level < view.viewport.last_level
                or not view.route.is_fused
                or BufferLocation(0, source_offset) in waypoints
            )


@pytest.mark.parametrize("name", PRESETS)
def test_preset_animation_moves_every_element_as_the_copies_do(name):
    view = RegionView(name)
    assert_animation_matches_copies(view)
    assert [phase.name for phase in view.animation.phases] == [*view.route.names] + [
        "fused"
    ] * view.route.is_fused


def test_presets_include_every_mnn_case():
    texts = [preset.texts for preset in PRESETS.values()]
    assert len(MNN_CASES) == 12 and all(case[:2] in texts for case in MNN_CASES)


@pytest.mark.parametrize("name", CHAINS)
def test_raster_route_matches_the_graph_output(name):
    graph = build_chain(CHAINS[name])
    (node,) = wb.optimize(graph, budget=0).graph.nodes
    view, inputs, start = explore(node), {}, 0
    for tensor in dict.fromkeys(node.operands):
        inputs[tensor.name] = np.arange(start, start + tensor.size, dtype="float32").reshape(tensor.shape)
        start += tensor.size
    (expected,) = wb.run(graph, inputs, backend="reference").values()
    fill = float(view.route.fill.replace("−", "-") or "nan")
    copied = compute_buffers(view)[-1]
    np.testing.assert_array_equal(np.where(copied < 0, fill, copied), expected.ravel())
    np.testing.assert_array_equal(
        apply(view.fusion.regions, np.arange(start), np.full(copied.size, -1)), copied
    )
    assert_animation_matches_copies(view)


def test_model_lists_its_rasters_and_their_cards_are_compact():
    result = wb.optimize(wb.examples.shufflenet(), budget=0)
    rasters = [node for node in result.graph.nodes if node.op == "Raster"]
    view = RegionView(result)
    assert view.choices == [f"Raster {node.name}" for node in rasters] + list(PRESETS)
    view.subject_dropdown.value = view.choices[len(rasters) - 1]
    assert view.route.buffers[-1].shape == rasters[-1].outputs[0].shape
    card = rasters[0]._repr_html_().partition("</style>")[2]
    assert "3136·i + 53312·j + k" in card and "perm [0, 2, 1, 3, 4]" in card
    assert "wb-formula" not in card and "((" not in card


def test_other_data_movement_is_one_hop():
    for function in (lambda b, x: b.transpose(x)), (lambda b, x: b.split(x, (3, 5), axis=1)):
        view = explore(build_chain(function).nodes[0])
        assert len(view.animation.phases) == 1
        assert_animation_matches_copies(view)


def test_a_window_moves_through_a_billion_elements():
    size = 32_000
    view = RegionView(fuse(*[Region((size, size), src=(0, (1, size)), dst=(0, (size, 1)))] * 3))
    view.offset_slider.value = offset = 12_345 * size + 678
    assert view.selected == BufferLocation(3, offset) and view.error == ""
    assert BufferLocation(0, 678 * size + 12_345) in find_svg_elements(view, "data-element")
    assert all(len(window.offsets) <= MAX_GRID_LINES**2 for window in view.viewport.windows)


def test_address_arithmetic_shows_the_fused_and_unfused_paths():
    view = RegionView()
    view.player.selected = "cell:2_5"
    assert view.selected == BufferLocation(2, 5)
    text = "".join(ElementTree.fromstring(f"<p>{view.player.reel['notes']['cell:2_5']}</p>").itertext())
    assert "middle[11 + 1·5 + 1·1 = 17]" in text and "source[10 + 1·1 + 1·8 = 19]" in text
    assert [hop.src for hop in view.select(5)] == [17, 19]


def test_pasted_regions_replace_the_chain_unless_they_are_invalid():
    view = RegionView()
    view.editors[0].value = "{0, 12, 1, 4, 0, 12, 3, 1, 3, 4, 3},"
    view.editors[1].value = "size: 1, -6, 3; src: 18, 36, 3, 1; dst: 0, 18, 3, 1"
    before = view.fusion
    click_button(view, "Fuse")
    assert "'slice'" in view.error and "negative" in view.error and view.fusion is before
    view.editors[1].value = view.editors[1].value.replace("-", "")
    click_button(view, "Add a copy")
    view.editors[2].value = "size: 6; src: 0, 1; dst: 0, 1"
    click_button(view, "Fuse")
    assert view.error == "" and view.subject_dropdown.value == "Your regions"
    assert str(view.fusion) == "size: 2, 3; src: 14, 1, 4; dst: 0, 3, 1"
    assert_animation_matches_copies(view)


def test_incorrect_answer_is_marked_and_a_correct_one_ends_the_quiz():
    view = RegionView(SLICE_PRESET, quiz=True)
    view.answer.value = INCORRECT_ANSWER
    click_button(view, "Check")
    assert view.animation.find_incorrect_offsets() == list(range(6, 18)) and view.selected == BufferLocation(
        2, 6
    )
    assert "should get source cell 24" in view.verdict_label.value
    assert "src: 24" not in view.details.content + view.picture().svg
    assert view.check(view.fusion.regions).ok and view.animation.find_incorrect_offsets() == []
    assert "src: 24" in view.details.content


@pytest.mark.parametrize(
    ("extra", "offset"), [("size: 1; src: 900, 1; dst: 5000, 1", 5000), ("size: 2; src: 0, 1; dst: 3, 0", 3)]
)
def test_extra_or_duplicate_write_in_an_answer_is_brought_into_view(extra, offset):
    view = RegionView(SLICE_PRESET)
    assert view.check(f"{view.fusion}\n{extra}").cell == offset
    assert view.animation.find_incorrect_offsets() == [offset]


def test_each_step_outlines_elements_of_its_buffer():
    view = RegionView("Pad, transpose, slice")
    for number, step in enumerate(view.fusion.steps, 1):
        view.details.click(f"step:{number}")
        assert view.step == number and "wb-outline" in view.player.reel["svg"]
        writes = set(view.viewport.find_written_offsets(view.fusion.chain[step.copy], step.copy + 1))
        assert all(
            writes.issuperset(region.list_addresses()[1].tolist()) for region in step.after + step.dropped
        )
    assert {step.copy for step in view.fusion.steps} == {1, 2}


def test_failed_fusion_shows_its_reason():
    view = RegionView("Rows that never line up (refused)")
    assert "do not line up" in view.details.content
    assert len(view.edit(*view.fusion.chain, limit=64).regions) > 8
    view.edit("size: 1000000000, 2; src: 0, 0, 1; dst: 0, 0, 1", "size: 2; src: 0, 1; dst: 0, 1")
    assert "writes offset 0 twice" in view.details.content
    assert view.viewport.find_double_write() == BufferLocation(1, 0) and not find_svg_elements(
        view, "data-element"
    )


def test_playback_is_controlled_from_python():
    view = RegionView()
    view.play(speed=2)
    assert view.player.playing and view.player.speed == 2
    view.seek(5)
    assert (view.player.playing, view.player.time) == (False, 5)


def test_export_is_animated_and_static_pictures_are_not(tmp_path):
    view = RegionView(SLICE_PRESET)
    view.filename_box.value = str(tmp_path / "animation.svg")
    click_button(view, "Save animation")
    assert len(ElementTree.parse(tmp_path / "animation.svg").findall(f".//{SVG}animateTransform")) == 36 + 18
    pictures = {
        "2 copies fuse into 2 regions": view._repr_mimebundle_()["image/svg+xml"],
        "size: 2, 3; src: 14": view.fusion._repr_svg_(),
        "One copy of 18 elements": Region.parse(INCORRECT_ANSWER)._repr_svg_(),
        "One copy of 0 elements": Region((0,), (0, (1,)), (0, (1,)))._repr_svg_(),
        "Nothing is copied": fuse([], Region.parse(INCORRECT_ANSWER))._repr_svg_(),
        "cell 6 should get": view.fusion.check(Region.parse(INCORRECT_ANSWER))._repr_svg_(),
    }
    for expected_text, svg in pictures.items():
        assert expected_text in "".join(ElementTree.fromstring(svg).itertext()) and "<animate" not in svg


def test_names_are_escaped():
    b = wb.GraphBuilder()
    graph = b.build(b.transpose(b.pad(b.input("<script>", (2, 3)), (1, 1, 1, 1))))
    card = wb.optimize(graph, budget=0).graph.nodes[0]._repr_html_()
    assert "&lt;script&gt;" in card and "<script>" not in card


@pytest.mark.parametrize(
    ("action", "expected_text"),
    [
        (lambda view: explore(build_chain(lambda b, x: b.relu(x)).nodes[0]), "Relu node .* has no regions"),
        (lambda view: RegionView(build_chain(lambda b, x: b.relu(x))), "no Raster node"),
        (lambda view: RegionView(3), "cannot show"),
        (lambda view: view.choose("Pad then crop"), "Did you mean 'Pad, then crop'"),
        (lambda view: view.edit(), "no copy"),
        (lambda view: view.check("1 2 3"), "Your answer"),
        (lambda view: view.select(20), "no offset 20"),
        (lambda view: view.show_step(99), "no step 99"),
        (lambda view: view.seek(-1), "time must be"),
        (lambda view: view.play(0), "speed must be"),
        (lambda view: view.export("animation.gif"), r"\.svg"),
        (lambda view: view.export("no/such/directory/animation.svg"), "Cannot write"),
    ],
)
def test_invalid_arguments_raise_descriptive_errors(action, expected_text):
    with pytest.raises(wb.WorkbenchError, match=expected_text):
        action(RegionView())
