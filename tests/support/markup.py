"""Parses the HTML and SVG that views produce."""

from html.parser import HTMLParser
from xml.etree import ElementTree

SPECIAL_NAMES = [
    "input:0",
    "onnx::Conv_1",
    'a"b',
    r"x\N",
    "<script>&lt;",
    "node",
    "end\\",
    "张量",
    "$x^{$",
    "a\x01\nb",
]


class ParsedHtml(HTMLParser):
    """The tags, attributes and text of some HTML."""

    def __init__(self, markup):
        super().__init__()
        self.tags, self.attributes, self.text = [], [], ""
        self.feed(str(markup))

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)
        self.attributes += attrs

    def handle_data(self, data):
        self.text += data


def extract_svg_text(svg):
    return " ".join(ElementTree.fromstring(svg).itertext())
