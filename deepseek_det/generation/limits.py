"""The most that one request may ask for. docs/reference/api.md states each of them."""

BODY_BYTES = 2**27
BODY_VALUES = 2**21  # strings, lists, objects, booleans and nulls
NESTING = 64  # lists and objects within one another
CHARACTERS_PER_TOKEN = 64  # a text may have this many for each token that a request may have
CHARACTERS_PER_ID = 4  # of a grammar or a stop string, which take as much room as one id
SAMPLES = 4096  # `n`
SAMPLE_INDEX = 2**31 - 1 - SAMPLES
ANSWERS = 16384  # prompts times `n`
TOTAL_IDS = 2**25  # prompt tokens and listed ids, over all answers
TOP_LOGPROBS = 1024
TOTAL_LOGPROBS = 2**25  # top and chosen ones, over all positions of all answers
LISTED_IDS = 4096  # in each of `stop_token_ids`, `token_ids_logprob` and `logit_bias`
STOP_STRINGS = 256
STOP_LENGTH = 1024
GRAMMAR_LENGTH = 2**18  # characters
GRAMMAR_SECONDS = 10  # to compile one
STRUCTURES = 1024  # in a `structural_tag`, and as many triggers
MESSAGES = 16384
TOOLS = 1024
TOOL_NAME_LENGTH = 256
RID_LENGTH = 256
SALT_LENGTH = 256
TOKENIZED_IDS = 2**20  # in one text of /tokenize, or one list of /detokenize
