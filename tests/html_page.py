"""An HTML parser for the tests of reports."""

from html.parser import HTMLParser


class HtmlPage(HTMLParser):
    """The tags, text nodes and URLs of the HTML file at `path`."""

    def __init__(self, path):
        super().__init__()
        self.tags, self.texts, self.urls = [], [], []
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.urls += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, text):
        self.texts.append(text)
