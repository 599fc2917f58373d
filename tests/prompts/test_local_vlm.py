import numpy as np
from support.workflow import load_study_config

from saco.prompts.llm_client import connect_endpoint
from saco.scorers import vlm


def test_the_default_vlm_is_served_locally_and_its_question_separates_parachutes(mini, tmp_path):
    config = load_study_config()
    results = mini.generate(["an image of a parachute", "an image of a sky"])
    with connect_endpoint(config.vlm, tmp_path) as chat:
        answers = [
            vlm.ask_yes_no(chat, np.asarray(result.image), config.tasks["parachute"].question) for result in results
        ]
    assert config.vlm.url is None and answers == ["yes", "no"]
