"""OpenAI's Responses API and Anthropic's Messages API. Each converts its request to a chat completion's."""
