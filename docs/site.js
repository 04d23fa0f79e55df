// The search reads a leading dash as "without this word", so "--lora-rank" would find nothing.
document.querySelector(".md-search__input")?.addEventListener("input", ({ target }) => {
  const words = target.value.replace(/(^|\s)-+(?=\w)/g, "$1");
  if (words !== target.value) target.value = words;
});
