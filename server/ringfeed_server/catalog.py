"""What the event loop knows of its datasets. It learns it by putting each question to a worker, once."""

from collections.abc import Callable

from ringfeed_server.jobs import Answered, Catalog, Question
from ringfeed_shared.errors import UnknownDatasetError
from ringfeed_shared.protocol import CODEC, Description, Refused

Listener = Callable[[Answered | Refused], None]


class Knowledge:
    def __init__(self, ask_a_worker: Callable[[Question], None]) -> None:
        self._ask_a_worker = ask_a_worker
        self.names: dict[str, str] = {}  # By key.
        self._answers: dict[Question, Answered] = {}
        self._listeners: dict[Question, list[Listener]] = {}

    def replace(self, catalog: Catalog) -> None:
        self.names = {key: name for name, key in catalog.datasets}
        self._answers = {q: answer for q, answer in self._answers.items() if q.dataset in self.names}

    def key(self, name: str) -> str:
        for key, known in self.names.items():
            if known == name:
                return key
        served = ", ".join(map(repr, sorted(self.names.values()))) or "nothing"
        raise UnknownDatasetError(f"The daemon has no dataset {name!r:.100}. It serves {served}.")

    def description(self, key: str) -> Description | None:
        answer = self._answers.get(Question(key, "description"))
        return None if answer is None else CODEC.decode(answer.data)

    def ask(self, question: Question, listener: Listener) -> None:
        if question in self._answers:
            listener(self._answers[question])
            return
        if question not in self._listeners:
            self._ask_a_worker(question)
        self._listeners.setdefault(question, []).append(listener)

    def learn(self, question: Question, reply: Answered | Refused) -> None:
        if isinstance(reply, Answered) and question.dataset in self.names:
            self._answers[question] = reply
        for listener in self._listeners.pop(question):
            listener(reply)
